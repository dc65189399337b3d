"""Estimates a plan's time in microseconds."""

import math

from jax_nuvec.planning.plan import FmaPlan, HopperPlan, Method, Plan
from jax_nuvec.planning.problem import ceil_div
from jax_nuvec.runtime.device import Device

_CYCLES_PER_US = 1700
_MEMORY_BYTES_PER_US = 2.9e6
_LAUNCH_US = 2.5


def _hopper_time(plan: HopperPlan, device: Device) -> float:
    problem, (m, n, k) = plan.problem, plan.tile
    row_bytes = k * problem.a.item_bytes
    products = {Method.TF32X3: 3, Method.F16X3: 1.5}.get(plan.method, 1)
    mmas = m // 64 * row_bytes // 32 * products
    tensor = mmas * max(n / 2, 16 + n / 4) * (1.1 if m == 64 else 1)
    loads = (m + n) * row_bytes / 56
    l2 = plan.blocks * (m / plan.cluster[1] + n / plan.cluster[0]) * row_bytes / 3000
    step = max(tensor, loads, l2) + 0.1 * (loads + l2)
    waves = ceil_div(plan.schedule.total * math.prod(plan.cluster), plan.blocks)
    time = waves * (plan.steps * step + 200 + 2 * n) / _CYCLES_PER_US
    traffic = sum(map(problem.bytes_of, (problem.a, problem.b, problem.result)))
    time = (
        _LAUNCH_US
        + max(time, traffic / _MEMORY_BYTES_PER_US)
        + 0.01 * (not problem.result.is_row_major)
    )
    for source, prepared in (problem.a, plan.workspace.a), (problem.b, plan.workspace.b):
        if source != prepared:
            time += _LAUNCH_US + 2 * problem.bytes_of(prepared) / _MEMORY_BYTES_PER_US
    return time + _LAUNCH_US * plan.method.is_guarded


def _fma_time(plan: FmaPlan, device: Device) -> float:
    m, n, k = plan.tile
    waves = ceil_div(plan.schedule.total, device.multiprocessors)
    step = max(m * n * k / 64, 600 if waves < 4 else 100)
    return _LAUNCH_US + waves * ceil_div(plan.problem.k, k) * step / _CYCLES_PER_US


def estimate(plan: Plan, device: Device) -> float:
    return _fma_time(plan, device) if isinstance(plan, FmaPlan) else _hopper_time(plan, device)
