"""FP8 operands with scales, whose sums are promoted to f32 after every block of K."""

from jax_nuvec.gemm.arguments import matrix_struct
from jax_nuvec.gemm.matrix import SCALE_BLOCK
from jax_nuvec.gemm.methods.base import Method, StepCost, WgmmaLoop
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import Tile
from jax_nuvec.gemm.workspace import Allocator, Workspace
from jax_nuvec.runtime.arguments import Members
from jax_nuvec.runtime.source import Component, Settings

_WIDEST_WGMMA = 128
# What promoting costs on an H100, from tiles of three widths at 4096×7168×4096. A column's cycles
# grow with the registers that it reads: no scale, one for each row, or one for each sum.
_STEP = StepCost(cycles=60)
_UNSCALED, _BY_ROW, _BY_SUM = 0.22, 0.76, 1.85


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


def _has_uniform_pieces(problem: Problem, wgmma_n: int) -> bool:
    assert problem.b.scales
    matrix, rows = problem.b.scales
    return not matrix.row_stride or rows % wgmma_n == 0


def _staged_scales(problem: Problem, tile: Tile, wgmma_n: int) -> list[int]:
    """Those that change along K."""
    of_weight = tile.n // wgmma_n if _has_uniform_pieces(problem, wgmma_n) else tile.n
    counts = (problem.a, tile.m), *((x, of_weight) for x in problem.weights)
    return [count for x, count in counts if x.scales and x.scales.matrix.column_stride]


def _promotion_cycles(problem: Problem, wgmma_n: int) -> float:
    of_a, of_b = (bool(x.scales and x.scales.matrix.column_stride) for x in (problem.a, problem.b))
    if of_b and not _has_uniform_pieces(problem, wgmma_n):
        return _BY_SUM
    return _BY_ROW if of_a or of_b else _UNSCALED


def _settings(problem: Problem, wgmma_n: int) -> Settings:
    return {"B_SCALE_IS_UNIFORM": _has_uniform_pieces(problem, wgmma_n)}


FP8 = Method(
    "fp8",
    dtypes=("e4m3", "e5m2"),
    mixed_dtypes=(("e4m3", "e5m2"),),
    wgmma=WgmmaLoop(
        lambda _: "mainloop/wgmma_fp8.cuh",
        ((64, 128), (16, 32, 64, 96, 128, 192, 256), (SCALE_BLOCK,)),
        cost=lambda rates: _STEP,
        promotion_cycles=_promotion_cycles,
        widest_promotion=_WIDEST_WGMMA,
        staged_scales=_staged_scales,
        settings=_settings,
        producer_registers=24,
        reads_only_k_major=True,
    ),
    lay_out=_lay_out,
    is_commutative=False,
)
