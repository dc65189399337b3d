"""The matrices of a ragged product, as the planner takes them."""

import math

from jax_nuvec.gemm.matrix import Matrix
from jax_nuvec.jaxprs.views import dense_strides
from jax_nuvec.ops.ragged.reference import Shape


def operand(dtype: str, shape: Shape, strides: Shape, leading: int, is_transposed: bool) -> Matrix:
    own = shape[leading:]
    group_stride = strides[-3] if len(own) == 3 else 0
    repeat_stride = math.prod(own) if math.prod(shape[:leading]) > 1 else 0
    batch_strides = (group_stride, repeat_stride) if leading else (group_stride,)
    matrix = Matrix(dtype, shape[-2], shape[-1], strides[-2], strides[-1], batch_strides)
    return matrix.transposed if is_transposed else matrix


def epilogue_input(dtype: str, shape: Shape, result: Matrix, is_per_group: bool) -> Matrix:
    slow, fast = dense_strides(shape)
    row_stride, group_stride = (0, slow) if is_per_group else (slow, 0)
    return Matrix(dtype, result.rows, result.columns, row_stride, fast, (group_stride,))


def row_sums_matrix(rows: int, spans: int) -> Matrix:
    return operand("f32", (spans, rows), dense_strides((spans, rows)), 0, True)
