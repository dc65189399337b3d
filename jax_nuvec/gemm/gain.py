"""Whether a plan is expected to beat XLA, for a product that the caller wrote with `lax`."""

from jax_nuvec.gemm.cost import estimate
from jax_nuvec.gemm.plan import Plan
from jax_nuvec.gemm.planner import choose_plan
from jax_nuvec.gemm.problem import TMA_ALIGNMENT, Accuracy, Output, Problem
from jax_nuvec.runtime.device import Device

# The estimate of XLA's extra pass counts bytes alone, so a fused product needs less of a margin.
_MARGIN, _FUSED_MARGIN = 1.05, 1.02


def _is_by_a_vector(problem: Problem) -> bool:
    """XLA does these without its library or the tensor cores."""
    return min(problem.m, problem.n, problem.k) == 1


def _has_epilogue(problem: Problem) -> bool:
    return problem.outputs[0].expression != Output(problem.result).expression


def _xla_us(problem: Problem, device: Device) -> float:
    result, xla = problem.result, device.rates.xla
    bare = Problem(
        problem.batch, problem.a, problem.b, (Output(result),), problem.accuracy
    ).numbered()
    is_complex = problem.a.is_complex or problem.b.is_complex
    time = xla.time_share * estimate(choose_plan(bare, device), device)
    if not _is_by_a_vector(problem):
        time = max(time, problem.matrices * xla.us_per_matrix)
        # XLA makes a real operand complex too.
        flops = (8 if is_complex else 2) * problem.matrices * problem.m * problem.n * problem.k
        if problem.a.real_dtype == "f32" and problem.accuracy is Accuracy.EXACT:
            time = max(time, flops / xla.true_f32_flop_per_us)
        elif min(x.alignment for x in (problem.a, problem.b, result)) < TMA_ALIGNMENT // 2:
            time = max(time, flops / xla.unaligned_flop_per_us)
    if _has_epilogue(problem):
        moved = map(problem.bytes_of, (result, result, *problem.inputs))
        time += sum(moved) / device.rates.gpu.memory_bytes_per_us
    return time


def why_no_gain(problem: Problem, plan: Plan, device: Device) -> str | None:
    if device.rates.xla is None:
        return f"no gain has been measured on the {device.name}"
    is_rounded = (
        problem.a.real_dtype == "f32" and Accuracy.EXACT not in plan.choice.method.accuracies
    )
    if is_rounded and _is_by_a_vector(problem):
        return "XLA multiplies by a vector in true f32"
    margin = _FUSED_MARGIN if _has_epilogue(problem) else _MARGIN
    if _xla_us(problem, device) < margin * estimate(plan, device):
        return "XLA is expected to be as fast"
    return None
