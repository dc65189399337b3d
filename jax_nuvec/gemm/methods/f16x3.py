"""True f32 from three f16 products, of operands that a pass has scaled and decomposed."""

import functools
from dataclasses import replace

from jax_nuvec.gemm.arguments import embedding_type, matrix_struct
from jax_nuvec.gemm.embedding import rows_of_b_for_a
from jax_nuvec.gemm.matrix import Matrix, round_up
from jax_nuvec.gemm.methods.base import Method, MmaLoop, StepCost, WgmmaLoop
from jax_nuvec.gemm.passes.decompose import (
    PART_RUN,
    Decompose,
    loads_quads,
    scaled_rows,
    segment_shift,
)
from jax_nuvec.gemm.passes.fix_up import FixUp, mask_bytes, mask_struct
from jax_nuvec.gemm.problem import Accuracy, Problem
from jax_nuvec.gemm.workspace import Allocator, Workspace
from jax_nuvec.runtime.arguments import Members, Struct
from jax_nuvec.runtime.program import Address
from jax_nuvec.runtime.source import Component, Settings

# The mma loop scales and adds a stage's sums in 140 instructions, and fetches 24 fragments.
_ADDING_CYCLES = 6


@functools.lru_cache(maxsize=256)
def _lay_out(problem: Problem, alignment: int, b_k_major: bool) -> Workspace:
    """The parts are always aligned and K-major."""
    allocator, depth = Allocator(problem), 2 * round_up(problem.k, PART_RUN)
    # Only the device knows where a group's parts start.
    part_depth = 0 if problem.groups else problem.part_depth

    def decomposed(source: Matrix, *, is_second: bool) -> Decompose:
        rows = scaled_rows(source)
        by_part = replace(rows, batch_strides=(*rows.batch_strides[:-1], 1))
        scales = allocator.matrix(by_part if part_depth else rows, "row_scale", 1, 1)
        parts = allocator.matrix(source, "f16", depth, depth)
        return Decompose(source, parts, problem.batch, is_second, scales, part_depth)

    sources = [problem.b] if rows_of_b_for_a(problem, problem.b) else [problem.a, problem.b]
    before = tuple(decomposed(x, is_second=i > 0) for i, x in enumerate(sources))
    of_a, of_b = before[0], before[-1]
    mask = Address(problem.workspace_buffer, allocator.reserve(mask_bytes(problem)))
    guard: Members = {
        "mask": mask_struct(mask),
        "a_scales": matrix_struct(of_a.row_scales, "const RowScale"),
        "b_scales": matrix_struct(of_b.row_scales, "const RowScale"),
    }
    members: Members = {
        "guard": Struct("F16x3Guard", guard, "mainloop/f16x3_guard.cuh"),
        "a_source": matrix_struct(problem.a, "const f32"),
        "b_source": matrix_struct(problem.b, "const f32"),
        "segment_shift": segment_shift(problem.a),
    }
    settings: Settings = {"B_ROWS_PER_SCALE": problem.n // of_b.row_scales.rows}
    for name, source in {"A": problem.a, "B": problem.b}.items():
        settings[f"EmbeddingOfSource{name}"] = embedding_type(source)
        settings[f"SOURCE_{name}_K_MAJOR"] = source.is_row_major
        settings[f"SOURCE_{name}_QUADS"] = source.is_row_major and loads_quads(source)
    a = rows_of_b_for_a(problem, of_b.prepared) or of_a.prepared
    after, main_loop = (FixUp(problem, mask),), Component(members, settings)
    return Workspace(a, of_b.prepared, allocator.size, before, after, main_loop)


F16X3 = Method(
    "3xf16",
    dtypes=("f32",),
    accuracies=(Accuracy.EXACT,),
    wgmma=WgmmaLoop(
        lambda _: "mainloop/wgmma_f16x3.cuh",
        ((64, 128), (64, 128), (32,)),
        # Three products, each at twice TF32's rate.
        cost=lambda rates: StepCost(1.5 * rates.f16x3_slowdown),
        accumulator_sets=3,
        producer_registers=24,
        step_group=2,
        keeps_running_sums=True,
        has_tf32_fallback=True,
    ),
    mma=MmaLoop(
        "mainloop/mma_f16x3.cuh",
        ((64, 128), (64, 128), (PART_RUN,)),
        conversion_cycles=lambda rates: _ADDING_CYCLES,
        products=1.5,
        accumulator_sets=2,
        fragment_copies=3,
        warp_tile=(32, 64),
        takes_half_steps=False,
        serves_hopper=lambda tile: False,
    ),
    lay_out=_lay_out,
    is_guarded=True,
)
