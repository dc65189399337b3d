"""A product as the kernels see it: a batch of strided matrices."""

import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import Self

MAX_BATCH_AXES = 3
ITEM_BYTES = {"f16": 2, "bf16": 2, "f32": 4, "line": 8}
TMA_ALIGNMENT = 16


def ceil_div(x: int, divisor: int) -> int:
    return -(-x // divisor)


def round_up(x: int, multiple: int) -> int:
    return ceil_div(x, multiple) * multiple


class Accuracy(Enum):
    """What the caller asks of the multiplications. Sums are always kept in f32."""

    EXACT = "exact"
    """As good as the operands' own type."""
    TF32 = "tf32"
    TF32X3 = "tf32x3"


@dataclass(frozen=True)
class Matrix:
    """Strides count elements. An axis that is shared, or of size 1, has stride 0."""

    dtype: str
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    batch_strides: tuple[int, ...]
    buffer: int
    offset_bytes: int = 0

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def transposed(self) -> Self:
        return replace(
            self,
            rows=self.columns,
            columns=self.rows,
            row_stride=self.column_stride,
            column_stride=self.row_stride,
        )

    @property
    def is_row_major(self) -> bool:
        return self.column_stride == 1 or self.row_stride != 1

    @property
    def as_stored(self) -> Self:
        """This matrix or its transpose, whichever has contiguous rows."""
        return self if self.is_row_major else self.transposed

    def has_rows_aligned_to(self, alignment: int) -> bool:
        """Whether each row is contiguous and starts on a multiple of `alignment` bytes."""
        strides = self.row_stride, *self.batch_strides
        contiguous = self.column_stride == 1 or self.columns == 1
        return contiguous and all(stride * self.item_bytes % alignment == 0 for stride in strides)

    def has_rows_of_whole(self, vector_bytes: int) -> bool:
        """Whether each row is made of aligned vectors of this size."""
        whole = self.columns * self.item_bytes % vector_bytes == 0
        return whole and self.has_rows_aligned_to(vector_bytes)

    def own_batch(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        """The batch's shape, with 1 along the axes that share this matrix."""
        return tuple(
            n if stride else 1 for n, stride in zip(batch, self.batch_strides, strict=True)
        )


@dataclass(frozen=True)
class Problem:
    """result = epilogue(a @ b.T, *inputs) for each batch index: `a` is M × K and `b` is N × K."""

    batch: tuple[int, ...]
    """One to MAX_BATCH_AXES sizes, fastest first."""
    a: Matrix
    b: Matrix
    result: Matrix
    accuracy: Accuracy = Accuracy.EXACT
    epilogue: str = "sum"
    """A CUDA expression of `sum` and of the inputs' values, `x0`, `x1` and so on."""
    inputs: tuple[Matrix, ...] = ()

    @property
    def m(self) -> int:
        return self.a.rows

    @property
    def n(self) -> int:
        return self.b.rows

    @property
    def k(self) -> int:
        return self.a.columns

    @property
    def matrices(self) -> int:
        return math.prod(self.batch)

    @property
    def layout(self) -> str:
        """In BLAS's letters for a row-major M × K times K × N: "t" is stored transposed."""
        return ("n" if self.a.is_row_major else "t") + ("t" if self.b.is_row_major else "n")

    @property
    def workspace_buffer(self) -> int:
        return self.result.buffer + 1

    @property
    def swapped(self) -> Self:
        """The same work, seen as the transposed product."""
        inputs = tuple(matrix.transposed for matrix in self.inputs)
        return replace(self, a=self.b, b=self.a, result=self.result.transposed, inputs=inputs)

    def bytes_of(self, matrix: Matrix) -> int:
        rows = matrix.rows if matrix.row_stride else 1
        columns = matrix.columns if matrix.column_stride else 1
        return math.prod(matrix.own_batch(self.batch)) * rows * columns * matrix.item_bytes
