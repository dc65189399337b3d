"""Copies an operand into real rows that are aligned, and K-major where the main loop needs that."""

import functools
from dataclasses import dataclass
from typing import Any

from jax_nuvec.gemm.arguments import embedding_type, matrix_struct, scheduler
from jax_nuvec.gemm.embedding import rows_of_b_for_a
from jax_nuvec.gemm.matrix import (
    CACHE_LINE,
    TMA_ALIGNMENT,
    Matrix,
    ceil_div,
    power_of_two_from,
    round_up,
)
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import Schedule
from jax_nuvec.gemm.workspace import Allocator, OperandPass, Workspace
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Launch
from jax_nuvec.runtime.source import Component, Grid, Settings, make_launch


@dataclass(frozen=True)
class Repack(OperandPass):
    verb = "repacks"

    def microseconds(self, rates: Any) -> float:
        start = rates.second_operand_us if self.is_second else rates.repack_us
        slowdown = rates.repack_row_values / self.source.as_stored.columns
        moved = self.moved_bytes
        return start + moved * (1 + slowdown) / rates.repack_bytes_per_us

    def launch(self, device: Device) -> Launch:
        source, packed = self.source, self.prepared
        if not packed.is_row_major:
            source, packed = source.transposed, packed.transposed
        transposes = not source.is_row_major if source.embedding else source.column_stride != 1
        threads, runs, run = 256, 4, 16 // source.item_bytes
        widest = 16 if transposes else 64
        runs_across = power_of_two_from(ceil_div(source.columns, run), 4, widest)
        rows, columns = threads * runs // runs_across, runs_across * run
        batch = source.own_batch(self.batch)
        schedule = Schedule.covering((source.rows, source.columns), batch, rows, columns)
        members = {
            "source": matrix_struct(source, "const Element"),
            "packed": matrix_struct(packed, "Element"),
        }
        settings: Settings = {
            "INDEPENDENT": self.is_second,
            "LAUNCHES_DEPENDENTS": True,
            "Element": "u16" if source.item_bytes == 2 else "f32",
            "EmbeddingOfSource": embedding_type(source),
            "TILE_M": rows,
            "TILE_N": columns,
            "TRANSPOSES": transposes,
        }
        tiles = scheduler((source.rows, source.columns, 0), batch, schedule)
        grid, own = Grid(min(schedule.total, 2**30), threads), Component(members, settings)
        return make_launch("passes/repack.cu", "nuvec_repack", device, grid, own, tiles)


def _aligned(allocator: Allocator, operand: Matrix, alignment: int, *, k_major: bool) -> Matrix:
    """The operand if its rows are aligned, and K-major where required, or else a copy."""
    if not (k_major or operand.is_row_major) and operand.is_strided:
        return _aligned(allocator, operand.transposed, alignment, k_major=True).transposed
    # Long rows start on a cache line, which TMA reads fastest.
    row_bytes = operand.columns * operand.item_bytes
    attainable = CACHE_LINE if row_bytes > 1024 else TMA_ALIGNMENT
    is_readable = operand.is_row_major and operand.is_strided
    if is_readable and operand.alignment >= min(alignment, attainable):
        return operand
    pitch = round_up(row_bytes, attainable) // operand.item_bytes
    return allocator.matrix(operand, operand.dtype, operand.columns, pitch)


@functools.lru_cache(maxsize=256)
def repacked(
    problem: Problem, alignment: int = 1, b_k_major: bool = False, *, a_k_major: bool = False
) -> Workspace:
    """With a pass for each operand that cannot be read where it lies."""
    allocator = Allocator(problem)
    if rows_of_b_for_a(problem, problem.b):
        b = _aligned(allocator, problem.b, alignment, k_major=b_k_major)
        if (a := rows_of_b_for_a(problem, b)) and b != problem.b:
            return Workspace(a, b, allocator.size, (Repack(problem.b, b, problem.batch, False),))
    a = _aligned(allocator, problem.a, alignment, k_major=a_k_major)
    b = _aligned(allocator, problem.b, alignment, k_major=b_k_major)
    copies = [(source, copy) for source, copy in ((problem.a, a), (problem.b, b)) if source != copy]
    passes = (Repack(*x, problem.batch, is_second=i > 0) for i, x in enumerate(copies))
    return Workspace(a, b, allocator.size, tuple(passes))
