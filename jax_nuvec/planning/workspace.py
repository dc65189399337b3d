"""Decides which operands are rewritten before the tensor cores read them, and where they go."""

from jax_nuvec.planning.plan import Method, Workspace
from jax_nuvec.planning.problem import (
    ITEM_BYTES,
    TMA_ALIGNMENT,
    Matrix,
    Problem,
    ceil_div,
    round_up,
)

# As in kernels/parts.cuh and kernels/doubts.cuh.
PART_RUN = 32
PATCH_ROWS, PATCH_COLUMNS = 16, 64

_CACHE_LINE = 128
_SPARE_BYTES = 64_000_000


def workspace_limit(problem: Problem) -> int:
    return problem.bytes_of(problem.a) + problem.bytes_of(problem.b) + _SPARE_BYTES


class _Allocator:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.size = 0

    def reserve(self, size: int) -> int:
        offset = round_up(self.size, _CACHE_LINE)
        self.size = offset + size
        return offset

    def matrix(self, like: Matrix, dtype: str, columns: int, pitch: int) -> Matrix:
        """A row-major matrix with the rows of `like`, shared over the same batch axes."""
        strides, elements = [], like.rows * pitch
        for size in like.own_batch(self.problem.batch):
            strides.append(elements if size > 1 else 0)
            elements *= size
        offset = self.reserve(elements * ITEM_BYTES[dtype])
        buffer = self.problem.workspace_buffer
        return Matrix(dtype, like.rows, columns, pitch, 1, tuple(strides), buffer, offset)

    def aligned_copy(self, source: Matrix) -> Matrix:
        """Long rows start on a cache line, which TMA reads fastest."""
        row_bytes = source.columns * source.item_bytes
        pitch = round_up(row_bytes, _CACHE_LINE if row_bytes > 1024 else TMA_ALIGNMENT)
        return self.matrix(source, source.dtype, source.columns, pitch // source.item_bytes)

    def readable(self, operand: Matrix, *, k_major: bool) -> Matrix:
        """The operand itself if TMA can read it, K-major where that is required, or else a copy."""
        if k_major or operand.is_row_major:
            usable = operand.is_row_major and operand.has_rows_aligned_to(TMA_ALIGNMENT)
            return operand if usable else self.aligned_copy(operand)
        return self.readable(operand.transposed, k_major=True).transposed


def lay_out(problem: Problem, method: Method) -> Workspace:
    allocator = _Allocator(problem)
    lines: tuple[Matrix, ...] = ()
    if method is Method.F16X3:
        depth = 2 * round_up(problem.k, PART_RUN)
        a, b = (allocator.matrix(x, "f16", depth, depth) for x in (problem.a, problem.b))
        lines = tuple(allocator.matrix(x, "line", 1, 1) for x in (problem.a, problem.b))
    else:
        a = allocator.readable(problem.a, k_major=False)
        b = allocator.readable(problem.b, k_major=method is Method.TF32)
    doubts = None
    if method.is_guarded:
        patches = ceil_div(problem.m, PATCH_ROWS) * ceil_div(problem.n, PATCH_COLUMNS)
        doubts = allocator.reserve(4 * patches * problem.matrices)
    return Workspace(a, b, allocator.size, lines, doubts)
