"""The workspace: split-K's partial sums, and what the passes around a kernel write."""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from jax_nuvec.gemm.matrix import (
    CACHE_LINE,
    ITEM_BYTES,
    Matrix,
    ceil_div,
    power_of_two_from,
    round_up,
)
from jax_nuvec.gemm.problem import Output, Problem
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Launch
from jax_nuvec.runtime.source import Component

_SPARE_BYTES = 64_000_000


class Pass(ABC):
    """A kernel that runs before or after the one that multiplies."""

    rewrites_results: ClassVar[bool] = False
    """Whether it may compute a result again from the epilogue's inputs."""

    @abstractmethod
    def microseconds(self, rates: Any) -> float:
        """`rates` is the table for passes."""

    @abstractmethod
    def launch(self, device: Device) -> Launch: ...


@dataclass(frozen=True)
class OperandPass(Pass):
    """Writes an operand to the workspace, in the form that the main loop reads."""

    source: Matrix
    prepared: Matrix
    batch: tuple[int, ...]
    is_second: bool
    """Whether it follows the other operand's pass, and so runs beside it."""
    verb: ClassVar[str]
    """For `explain`."""

    @property
    def moved_bytes(self) -> int:
        """Without the copy's padding."""
        return (3 if self.source.embedding == (2, 2) else 2) * self.source.bytes_in(self.batch)


@dataclass(frozen=True)
class Workspace:
    a: Matrix
    b: Matrix
    """The operands as the main loop reads them: in place, or as a pass has prepared them."""
    size: int = 0
    passes_before: tuple[OperandPass, ...] = ()
    passes_after: tuple[Pass, ...] = ()
    main_loop: Component = field(default=Component({}, {}), compare=False)
    """The members of the kernel's `MainLoop`, and its settings. They follow from the passes."""


def usual_workspace_limit(problem: Problem) -> int:
    """However much memory there is, no speed is worth more than this."""
    if problem.groups and problem.wider.dtype != "f32":
        return _SPARE_BYTES
    # A complex operand's copy may hold each value twice.
    copies = 2 if problem.a.is_complex and problem.b.is_complex else 1
    operands = copies * (problem.bytes_of(problem.a) + problem.bytes_of(problem.b))
    accumulators = 4 * problem.matrices * problem.m * problem.n if problem.reductions else 0
    return operands + accumulators + _SPARE_BYTES


def _dense(
    dtype: str, batch: tuple[int, ...], rows: int, columns: int, pitch: int, buffer: int
) -> Matrix:
    strides = (
        rows * pitch * math.prod(batch[:axis]) if size > 1 else 0 for axis, size in enumerate(batch)
    )
    return Matrix(dtype, rows, columns, pitch, 1, tuple(strides), buffer)


def partials_run(columns: int) -> int:
    """How many partial sums are moved at a time; their rows are padded to a multiple."""
    return power_of_two_from(columns, 1, 4)


def transposes_partials(result: Matrix) -> bool:
    """They lie as the result does, except that a complex value's parts must share a row."""
    return not (result.is_row_major or result.embedding)


@functools.lru_cache(maxsize=256)
def split_along_k(problem: Problem, depth: int) -> Problem:
    """The products of the parts of K, as f32 matrices at the start of the workspace."""
    kept = len(problem.batch) if problem.matrices > 1 or problem.groups else 0
    batch = *problem.batch[:kept], ceil_div(problem.k, depth)

    def shared_by_parts(x: Matrix) -> Matrix:
        scales = x.scales and x.scales._replace(matrix=shared_by_parts(x.scales.matrix))
        return replace(x, batch_strides=(*x.batch_strides[:kept], 0), scales=scales)

    a, b = map(shared_by_parts, (problem.a, problem.b))
    is_transposed = transposes_partials(problem.result)
    stored = problem.result.transposed if is_transposed else problem.result
    pitch = round_up(stored.columns, partials_run(stored.columns))
    partials = _dense("f32", batch, stored.rows, pitch, pitch, problem.workspace_buffer)
    partials = (
        partials.transposed if is_transposed else replace(partials, embedding=stored.embedding)
    )
    outputs = (Output(partials),)
    parts = Problem(batch, a, b, outputs, problem.accuracy, part_depth=depth)
    # Every part reads the same sizes.
    groups = problem.groups and problem.groups._replace(stride=0)
    return replace(parts, symmetry=problem.symmetry, groups=groups)


class Allocator:
    """Hands out the workspace that follows split-K's partial sums."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.size = problem, 0
        if problem.part_depth:
            self.size = problem.bytes_of(problem.result)

    def reserve(self, size: int) -> int:
        offset = round_up(self.size, CACHE_LINE)
        self.size = offset + size
        return offset

    def matrix(self, like: Matrix, dtype: str, columns: int, pitch: int) -> Matrix:
        """A row-major matrix with the rows of `like`, shared over the same batch axes."""
        batch = like.own_batch(self.problem.batch)
        matrix = _dense(dtype, batch, like.rows, columns, pitch, self.problem.workspace_buffer)
        offset = self.reserve(math.prod(batch) * like.rows * pitch * ITEM_BYTES[dtype])
        return replace(matrix, offset_bytes=offset)
