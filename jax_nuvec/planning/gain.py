"""Whether a plan is expected to beat XLA, for a product that the caller wrote with `lax`.

XLA is level with us, or a little ahead, except on three slow paths. Their rates are the best that
`docs/performance.md` records for XLA on an H100, so that a doubtful product stays where it is.
"""

from dataclasses import replace

from jax_nuvec.planning.cost import estimate
from jax_nuvec.planning.plan import Plan
from jax_nuvec.planning.planner import choose_plan
from jax_nuvec.planning.problem import TMA_ALIGNMENT, Accuracy, Problem, round_up
from jax_nuvec.planning.rates import Gpu
from jax_nuvec.runtime.device import Device

_XLA_LEAD = 0.95
_TRUE_F32_FLOP_PER_US = 51e6
_UNALIGNED_FLOP_PER_US = 240e6
# XLA's library pads each matrix of a batch to whole tiles.
_SMALLEST_TILE = 32
_MARGIN = 1.05


def _xla_us(problem: Problem, device: Device) -> float:
    result = replace(problem.result, buffer=2)
    bare = replace(problem, result=result, epilogue="sum", inputs=())
    time = _XLA_LEAD * estimate(choose_plan(bare, device), device)
    # XLA multiplies by a vector without its library.
    if min(problem.m, problem.n, problem.k) > 1:
        area = round_up(problem.m, _SMALLEST_TILE) * round_up(problem.n, _SMALLEST_TILE)
        flops = 2 * problem.matrices * area * problem.k
        if problem.a.dtype == "f32" and problem.accuracy is Accuracy.EXACT:
            time = max(time, flops / _TRUE_F32_FLOP_PER_US)
        elif min(x.alignment for x in (problem.a, problem.b, result)) < TMA_ALIGNMENT // 2:
            time = max(time, flops / _UNALIGNED_FLOP_PER_US)
    if problem.epilogue != bare.epilogue:
        moved = map(problem.bytes_of, (result, result, *problem.inputs))
        time += sum(moved) / Gpu.memory_bytes_per_us
    return time


def why_no_gain(plan: Plan, device: Device) -> str | None:
    if device.architecture != 90:
        return f"no gain has been measured on the {device.name}"
    problem = plan.problem.swapped if plan.choice.swapped else plan.problem
    if _xla_us(problem, device) < _MARGIN * estimate(plan, device):
        return "XLA is expected to be as fast"
    return None
