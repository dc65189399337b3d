"""A batch of thin matrices that share their B is one tall product: that of their stack."""

import functools
import math

from jax_nuvec.gemm.matrix import Matrix, round_up
from jax_nuvec.gemm.problem import Output, Problem
from jax_nuvec.gemm.tiling import WARPGROUP_ROWS

_ALIGNED_ELEMENTS = 8


def stack_axis(problem: Problem) -> int | None:
    """The longest batch axis along which only A changes, if the matrices are worth stacking."""
    is_plain = not (problem.symmetry or problem.reductions or problem.part_depth or problem.groups)
    strides = enumerate(zip(problem.a.batch_strides, problem.b.batch_strides, strict=True))
    axes = [axis for axis, (of_a, of_b) in strides if of_a and not of_b]
    if not (axes and is_plain and problem.m <= WARPGROUP_ROWS):
        return None
    return max(axes, key=lambda axis: problem.batch[axis])


@functools.lru_cache(maxsize=256)
def flattened(problem: Problem, axis: int, matrix_rows: int | None = None) -> Problem:
    """The bare product of the stacks, as if A and the result were copied into aligned rows."""
    rows = problem.batch[axis] * (matrix_rows or problem.m)
    batch = *problem.batch[:axis], 1, *problem.batch[axis + 1 :]

    def stack(matrix: Matrix) -> Matrix:
        pitch = round_up(matrix.columns, _ALIGNED_ELEMENTS)
        strides = (rows * pitch * math.prod(batch[:i]) * (n > 1) for i, n in enumerate(batch))
        return Matrix(matrix.dtype, rows, matrix.columns, pitch, 1, tuple(strides), matrix.buffer)

    outputs = (Output(stack(problem.result)),)
    return Problem(batch, stack(problem.a), problem.b, outputs, problem.accuracy)
