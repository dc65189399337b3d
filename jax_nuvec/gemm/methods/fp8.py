"""FP8 operands with scales, whose sums are promoted to f32 after every block of K."""

from jax_nuvec.gemm.arguments import matrix_struct
from jax_nuvec.gemm.methods.base import Method, StepCost, WgmmaLoop
from jax_nuvec.gemm.problem import SCALE_BLOCK, Problem
from jax_nuvec.gemm.workspace import Allocator, Workspace
from jax_nuvec.runtime.arguments import Members
from jax_nuvec.runtime.source import Component, Settings

_WIDEST_WGMMA = 128
# Counted in instructions, and not fitted: the tensor cores drain, and a lane adds 64 sums.
_PROMOTION = StepCost(latency=200)


def _lay_out(problem: Problem, alignment: int, b_k_major: bool) -> Workspace:
    """Nothing is repacked."""
    of_a, of_b, *of_gate = (x.scales for x in (problem.a, *problem.weights) if x.scales)
    members: Members = {
        "a_scales": matrix_struct(of_a.matrix, "const f32"),
        "b_scales": [matrix_struct(x.matrix, "const f32") for x in (of_b, *of_gate)],
    }
    settings = Settings()
    for name, scales in {"A": of_a, "B": of_b}.items():
        settings[f"{name}_ROWS_PER_SCALE"] = scales.rows
        settings[f"{name}_SCALES_BY_K"] = scales.matrix.column_stride != 0
    main_loop = Component(members, settings)
    return Workspace(problem.a, problem.b, Allocator(problem).size, main_loop=main_loop)


def _settings(problem: Problem, wgmma_n: int) -> Settings:
    assert problem.b.scales
    matrix, rows = problem.b.scales
    return {"B_SCALE_IS_UNIFORM": not matrix.row_stride or rows % wgmma_n == 0}


FP8 = Method(
    "fp8",
    dtypes=("e4m3", "e5m2"),
    mixed_dtypes=(("e4m3", "e5m2"),),
    wgmma=WgmmaLoop(
        lambda _: "mainloop/wgmma_fp8.cuh",
        ((64, 128), (16, 32, 64, 96, 128, 192, 256), (SCALE_BLOCK,)),
        cost=lambda rates: _PROMOTION,
        widest_promotion=_WIDEST_WGMMA,
        settings=_settings,
        producer_registers=24,
        reads_only_k_major=True,
    ),
    lay_out=_lay_out,
    is_commutative=False,
)
