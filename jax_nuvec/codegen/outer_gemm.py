"""The launch of kernels/outer_gemm.cu."""

from jax_nuvec.codegen import arguments
from jax_nuvec.codegen.constant_frame import framed_kernel
from jax_nuvec.codegen.source import kernel_name
from jax_nuvec.planning import outer
from jax_nuvec.runtime.program import Launch


def outer_gemm(plan: outer.OuterPlan) -> Launch:
    problem = plan.problem
    settings = arguments.operand_settings(problem.a, problem.b) | {
        "THREADS": outer.THREADS,
        "RESIDENT_BLOCKS": plan.resident,
        "ROWS_AT_ONCE": plan.rows_at_once,
        "OVERHANG": plan.overhang,
        "PERIOD": plan.period,
        "RESULT_RUN": problem.result.longest_run(plan.run),
        "STREAMS_RESULT": plan.streams_result,
    }
    operands = arguments.matrix_fields(problem.a, problem.b)
    covered = problem, plan.tile, plan.schedule
    kernel, fields = framed_kernel(
        "outer_gemm.cu", kernel_name(plan), plan.device, *covered, operands, settings
    )
    return Launch(kernel, fields, plan.schedule.total, outer.THREADS)
