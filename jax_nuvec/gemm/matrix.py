"""A strided matrix in one of a custom call's buffers, and the units that it is measured in."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from jax_nuvec.gemm.packing import BLOCK_DEPTH, COLUMN_GRANULE, Packing

SCALE_BLOCK = 128
ITEM_BYTES = {"e4m3": 1, "e5m2": 1, "f16": 2, "bf16": 2, "f32": 4, "c64": 8, "row_scale": 16}
TMA_ALIGNMENT = 16
CACHE_LINE, SECTOR_BYTES = 128, 32


def ceil_div(x: int, divisor: int) -> int:
    return -(-x // divisor)


def round_up(x: int, multiple: int) -> int:
    return ceil_div(x, multiple) * multiple


def power_of_two_from(size: int, smallest: int, largest: int) -> int:
    """The first power of two that is at least `size`, within these bounds."""
    return max(smallest, min(1 << max(size - 1, 0).bit_length(), largest))


class Embedding(NamedTuple):
    """How many rows and columns of a real matrix stand for one complex value. See embedding.py."""

    rows: int = 1
    columns: int = 1


class Scales(NamedTuple):
    """What an FP8 operand's values are multiplied by."""

    matrix: "Matrix"
    """In f32, with a column for each SCALE_BLOCK of K. A stride of 0 shares a scale."""
    rows: int = 1
    """How many of the operand's have each of its rows: 1 or SCALE_BLOCK."""


class Packed(NamedTuple):
    """A quantised weight. Its matrix has the strides of the dequantised one, with K last."""

    packing: Packing
    buffer: int = -1
    """Holds the scales, and the next one any zero points."""


@dataclass(frozen=True)
class Matrix:
    """Strides count elements. An axis that is shared, or of size 1, has stride 0.

    An operand or a result of more than one element has stride 1 along its rows or its columns.
    """

    dtype: str
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    batch_strides: tuple[int, ...]
    buffer: int = -1
    """Which of the custom call's holds it. `Problem.numbered` says."""
    offset_bytes: int = 0
    conjugated: bool = False
    """Whether the values are the conjugates of those in memory."""
    embedding: Embedding | None = None
    """If this real matrix stands for a complex one. Its strides then hold from value to value."""
    scales: Scales | None = None
    """Their buffer follows this one's."""
    packed: Packed | None = None

    @property
    def is_complex(self) -> bool:
        return self.dtype == "c64"

    @property
    def is_whole(self) -> bool:
        """Whether it varies along both axes, unlike a row, a column or a scalar."""
        return bool(self.row_stride and self.column_stride)

    @property
    def real_dtype(self) -> str:
        return "f32" if self.is_complex else self.dtype

    def embedded(self, embedding: Embedding) -> Self:
        def stride(size: int, complex_stride: int, parts: int) -> int:
            return 1 if (size, parts) == (1, 2) else 2 * complex_stride // parts

        return replace(
            self,
            dtype="f32",
            rows=self.rows * embedding.rows,
            columns=self.columns * embedding.columns,
            row_stride=stride(self.rows, self.row_stride, embedding.rows),
            column_stride=stride(self.columns, self.column_stride, embedding.columns),
            batch_strides=tuple(2 * x for x in self.batch_strides),
            embedding=embedding,
        )

    @functools.cached_property
    def as_complex(self) -> Self:
        """Undoes `embedded`."""
        assert self.embedding
        rows, columns = self.embedding
        return replace(
            self,
            dtype="c64",
            rows=self.rows // rows,
            columns=self.columns // columns,
            row_stride=self.row_stride * rows // 2,
            column_stride=self.column_stride * columns // 2,
            batch_strides=tuple(x // 2 for x in self.batch_strides),
            embedding=None,
        )

    @property
    def is_strided(self) -> bool:
        """Whether its strides alone give its values, as they do for any real matrix."""
        side_by_side = (1, 2) if self.is_row_major else (2, 1)
        return not self.embedding or (self.embedding == side_by_side and not self.conjugated)

    @property
    def mirrored(self) -> Self:
        """Of a result: where each value's mirror image goes."""
        return (
            self.as_complex.transposed.embedded(self.embedding)
            if self.embedding
            else self.transposed
        )

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def needs_decoding(self) -> bool:
        """FP8 tensor cores take a packed weight as it is, with `scales` of its own."""
        return bool(self.packed and not self.scales)

    @property
    def value_bytes(self) -> float:
        """In memory, with a packed value's share of the scales."""
        return self.packed.packing.value_bytes if self.packed else self.item_bytes

    @property
    def packed_shape(self) -> tuple[int, int]:
        """The blocks of K, and the rows that each has."""
        return ceil_div(self.columns, BLOCK_DEPTH), round_up(self.rows, COLUMN_GRANULE)

    @property
    def matrix_strides(self) -> tuple[int, ...]:
        """A packed matrix's batch strides, in matrices."""
        return tuple(x // (self.rows * self.columns) for x in self.batch_strides)

    @property
    def transposed(self) -> Self:
        return replace(
            self,
            rows=self.columns,
            columns=self.rows,
            row_stride=self.column_stride,
            column_stride=self.row_stride,
            embedding=self.embedding and Embedding(*self.embedding[::-1]),
        )

    @property
    def is_row_major(self) -> bool:
        if self.embedding:
            return self.as_complex.is_row_major
        return self.column_stride == 1 or self.row_stride != 1

    @functools.cached_property
    def as_stored(self) -> Self:
        """This matrix or its transpose, whichever has contiguous rows."""
        if self.embedding:
            parts = self.as_complex.as_stored.embedded(Embedding(1, 2))
            return replace(parts, conjugated=False, embedding=None)
        return self if self.is_row_major else self.transposed

    @functools.cached_property
    def alignment(self) -> int:
        """The bytes, up to a cache line, on a multiple of which every stored row starts."""
        strides = self.as_stored.row_stride, *self.batch_strides
        return math.gcd(CACHE_LINE, self.offset_bytes, *(x * self.item_bytes for x in strides))

    def block(self, rows: range, columns: range, first_matrix: Sequence[int] = ()) -> Self:
        """A view of some rows and columns, from this place in the batch on."""
        offset = rows.start * self.row_stride + columns.start * self.column_stride
        offset += sum(i * x for i, x in zip(first_matrix, self.batch_strides, strict=False))
        offset_bytes = self.offset_bytes + offset * self.item_bytes
        return replace(self, rows=len(rows), columns=len(columns), offset_bytes=offset_bytes)

    def longest_run(self, most: int) -> int:
        """The most elements, up to `most` and 16 bytes, of which every stored row is whole runs."""
        stored = self.as_stored
        sizes = stored.columns, stored.row_stride, *stored.batch_strides
        return math.gcd(most, 16 // self.item_bytes, self.offset_bytes // self.item_bytes, *sizes)

    def bytes_in(self, batch: tuple[int, ...]) -> int:
        if self.embedding:
            return self.as_complex.bytes_in(batch)
        rows = self.rows if self.row_stride else 1
        columns = self.columns if self.column_stride else 1
        return math.ceil(math.prod(self.own_batch(batch)) * rows * columns * self.value_bytes)

    def own_batch(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        """The batch's shape, with 1 along the axes that share this matrix."""
        return tuple(
            n if stride else 1 for n, stride in zip(batch, self.batch_strides, strict=True)
        )
