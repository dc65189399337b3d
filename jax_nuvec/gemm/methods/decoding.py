"""16-bit rows by a quantised weight, which is decoded in registers."""

from jax_nuvec.gemm.arguments import packed_weights
from jax_nuvec.gemm.matrix import ceil_div
from jax_nuvec.gemm.methods.base import Method, StepCost, WgmmaLoop
from jax_nuvec.gemm.packing import BLOCK_DEPTH, Packing
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import Tile
from jax_nuvec.gemm.workspace import Allocator, Workspace

# On an H100, from int4 tiles of 16 to 192 rows: decoding a step takes longer than its products.
_STEP = StepCost(cycles=60, latency=520)
# Counted for one pair of codes: shifts, masks and packed multiply-adds.
_INSTRUCTIONS = {"int4": 2.75, "e2m1": 4.25, "int8": 5, "e4m3": 10}


def decoding_instructions(packing: Packing) -> float:
    """For each pair that a lane decodes."""
    return _INSTRUCTIONS[packing.codes] + (packing.has_zero_points and packing.codes == "int8")


def _lay_out(problem: Problem, alignment: int, b_k_major: bool) -> Workspace:
    """Nothing is repacked."""
    weights = (problem.a,) if problem.a.packed else problem.weights
    own = packed_weights(*weights)
    return Workspace(problem.a, problem.b, Allocator(problem).size, main_loop=own)


def _staged_scales(problem: Problem, tile: Tile, wgmma_n: int) -> list[int]:
    assert problem.a.packed
    return [ceil_div(tile.m * problem.a.packed.packing.scale_bytes, 4)]


DECODING = Method(
    "decoding",
    dtypes=("f16", "bf16"),
    decodes=True,
    wgmma=WgmmaLoop(
        lambda _: "mainloop/wgmma_decoding.cuh",
        ((64, 128, 192), range(16, 257, 16), (BLOCK_DEPTH,)),
        reads_a_into_registers=lambda a: True,
        fragment_registers=lambda tile: 48,
        cost=lambda rates: _STEP,
        staged_scales=_staged_scales,
        reads_only_k_major=True,
    ),
    lay_out=_lay_out,
    is_commutative=False,
)
