"""Estimates a plan's time in microseconds, from what its kernels ask of the GPU."""

import math

from jax_nuvec.planning import rates
from jax_nuvec.planning.plan import Plan
from jax_nuvec.planning.problem import ceil_div
from jax_nuvec.runtime.device import Device


def _slowest(*times: float) -> float:
    """The largest, plus a little for each of the others that comes close to it."""
    return sum(time**rates.GPU.sharpness for time in times) ** (1 / rates.GPU.sharpness)


def _multiplying_us(plan: Plan, device: Device) -> float:
    demand, problem, gpu = plan.kernel.demand(), plan.problem, rates.GPU
    tiles_per_sm = ceil_div(demand.tiles, device.multiprocessors)
    waves = max(1, math.ceil(tiles_per_sm / demand.resident - 0.25))
    busy = max(demand.busy_cycles, demand.l2_bytes / gpu.sm_bytes_per_cycle)
    on_sm = max(tiles_per_sm * busy, waves * demand.latency_cycles)
    in_l2 = demand.tiles * demand.l2_bytes / (device.multiprocessors * gpu.l2_bytes_per_cycle)
    moved = problem.a, problem.b, problem.result, *problem.inputs
    in_memory = sum(map(plan.problem.bytes_of, moved)) / gpu.memory_bytes_per_us
    return demand.start_us + _slowest(
        on_sm / rates.CYCLES_PER_US, in_l2 / rates.CYCLES_PER_US, in_memory
    )


def _other_passes_us(plan: Plan) -> float:
    problem, workspace, gpu = plan.kernel.problem, plan.kernel.workspace, rates.GPU
    time = gpu.repair_us * plan.choice.method.is_guarded
    for source, prepared in (problem.a, workspace.a), (problem.b, workspace.b):
        moved = 2 * problem.bytes_of(source)
        if workspace.lines:
            moved += int(moved * gpu.column_split) * (not source.is_row_major)
            time += gpu.split_us + moved / gpu.split_bytes_per_us
        elif prepared != source:
            time += gpu.repack_us + moved / gpu.repack_bytes_per_us
    if plan.splits > 1:
        time += gpu.reduce_us + problem.bytes_of(problem.result) / gpu.reduce_bytes_per_us
    return time


def estimate(plan: Plan, device: Device) -> float:
    return _multiplying_us(plan, device) + _other_passes_us(plan)
