"""A product as the kernels see it: a batch of strided matrices."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple, Self

from jax_nuvec.gemm.packing import BLOCK_DEPTH, COLUMN_GRANULE, Packing

MAX_BATCH_AXES = 3
"""As many as a tensor map has room for. Splitting K may add one."""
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


class Accuracy(Enum):
    """What the caller asks of the multiplications. Accumulation is always in f32."""

    EXACT = "exact"
    """As good as the operands' own type."""
    TF32 = "tf32"
    TF32X3 = "tf32x3"


class Symmetry(Enum):
    """Of a product's accumulators. One triangle is then computed, and mirrored."""

    SYMMETRIC = "symmetric"
    HERMITIAN = "Hermitian"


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


class Rest(Enum):
    """What a ragged M's rows after the last group hold."""

    EPILOGUE = "the epilogue of zero"
    ZERO = "zero"
    SKIPPED = "anything, since they are not written"


class Groups(NamedTuple):
    """M or K is cut into groups, which the first batch axis counts. There is at most one more."""

    axis: str
    """Either "m", where each group has its own `b`, or "k", where it has its own result.

    With FP8 operands, each group of a K must be whole blocks of SCALE_BLOCK.
    """
    stride: int
    """Of the sizes, along the second batch axis."""
    buffer: int = -1
    """Holds the sizes, as 32-bit integers."""
    rest: Rest = Rest.EPILOGUE
    gathers: bool = False
    """Whether the next buffer has, for each place on the ragged axis, the row of `a` to read."""


class Output(NamedTuple):
    """One result of the epilogue, which is stored to its matrix in that matrix's dtype."""

    matrix: Matrix
    """Its columns may include padding past N, which a kernel may overwrite to store whole runs."""
    expression: str = "sum"
    """CUDA, of the accumulator `sum` and of `x0`, `x1`, ...: the gate's, then the inputs.

    Beside reductions it may also name `column_index`, and `r0`, `r1`, ...: their results for its
    own row and span. Those that are named come first, and name none themselves.
    """


class Reduction(NamedTuple):
    """A result of the epilogue that is reduced along rows, over every `Problem.span` columns."""

    matrix: Matrix
    """In f32, with a column for each span. Kernels write it fastest if its rows are neighbours."""
    expression: str
    is_maximum: bool = False
    """Otherwise it is a sum. Both keep a NaN."""


class Quantized(NamedTuple):
    """A result of the epilogue that is written as FP8, with a scale for each SCALE_BLOCK of a row.

    A copy in f32, without scales, takes only the largest magnitude of each such block.
    """

    straight: Matrix | None
    transposed: Matrix | None
    """N × M. Each group of a ragged M must then be whole blocks."""
    expression: str
    rounded_to: str
    """First. It has 16 bits, and is the outputs' dtype too."""

    @property
    def copies(self) -> tuple[Matrix, ...]:
        return tuple(filter(None, (self.straight, self.transposed)))

    @property
    def matrix(self) -> Matrix:
        """The one with the last buffer."""
        last = self.copies[-1]
        return last.scales.matrix if last.scales else last


@dataclass(frozen=True)
class Problem:
    """Each output is a function of `a @ b.T` and the inputs. `a` is M × K, and `b` is N × K.

    With complex operands, a real result takes the product's real part.
    """

    batch: tuple[int, ...]
    """One to MAX_BATCH_AXES sizes, fastest first."""
    a: Matrix
    b: Matrix
    outputs: tuple[Output, ...]
    """They have one dtype and one order, and rows that are aligned alike."""
    accuracy: Accuracy = Accuracy.EXACT
    inputs: tuple[Matrix, ...] = ()
    part_depth: int = 0
    """If not 0, the last batch axis counts parts of K this deep, and the result is workspace."""
    gate: Matrix | None = None
    """A second `b`, laid out alike. It has accumulators of its own."""
    has_heavy_epilogue: bool = False
    """Whether it needs registers of its own."""
    groups: Groups | None = None
    symmetry: Symmetry | None = None
    reductions: tuple[Reduction, ...] = ()
    """For a real product with a dense K and row-major outputs, of which it may then have none."""
    span: int = 64
    """64 or 128."""
    second: tuple[Matrix, ...] = ()
    """Another `a` and `b`, laid out alike, whose product is added to the same accumulators."""
    quantized: tuple[Quantized, ...] = ()
    """For an FP8 product whose N is a multiple of 16. Their copies have one dtype."""

    @property
    def parts(self) -> int:
        """How many neighbouring accumulators make one value of the result."""
        return 2 if self.result.embedding else 1

    @property
    def is_mixed(self) -> bool:
        """Whether one operand is f32 and the other has 16 bits."""
        return ITEM_BYTES[self.a.real_dtype] != ITEM_BYTES[self.b.real_dtype]

    @property
    def wider(self) -> Matrix:
        """Of the two operands; `a` unless `b` has the wider real dtype."""
        return self.b if self.is_mixed and self.b.dtype == "f32" else self.a

    @property
    def is_ragged_in_m(self) -> bool:
        return self.groups is not None and self.groups.axis == "m"

    @property
    def is_ragged_in_k(self) -> bool:
        return self.groups is not None and self.groups.axis == "k"

    @property
    def gathers(self) -> bool:
        return self.groups is not None and self.groups.gathers

    @property
    def pairs(self) -> int:
        return 2 if self.second else 1

    @property
    def is_compound(self) -> bool:
        """Whether it may have no plan, and must then be run as plainer problems."""
        has_more_to_load = self.gate or self.second or self.gathers
        return bool(has_more_to_load or self.quantized or (self.groups and self.reductions))

    @property
    def weights(self) -> tuple[Matrix, ...]:
        return (self.b, self.gate) if self.gate else (self.b,)

    @property
    def result(self) -> Matrix:
        """Where nothing is stored, plans are laid out as for a result in the operands' dtype."""
        if self.outputs:
            return self.outputs[0].matrix
        pitch, strides = round_up(self.n, self.span), (0,) * len(self.batch)
        dtype = self.quantized[0].rounded_to if self.quantized else self.a.dtype
        return Matrix(dtype, self.m, pitch, pitch, 1, strides, self.sinks[0].matrix.buffer)

    @property
    def results(self) -> tuple[Matrix, ...]:
        return tuple(output.matrix for output in self.outputs)

    @property
    def sinks(self) -> tuple[Output | Reduction | Quantized, ...]:
        """All that the epilogue gives, in the order of the buffers."""
        return *self.outputs, *self.reductions, *self.quantized

    @property
    def destinations(self) -> tuple[Matrix, ...]:
        """Where an accumulator is stored: the results, and then their mirror images."""
        return *self.results, *(x.mirrored for x in self.results if self.symmetry)

    @property
    def operands(self) -> tuple[Matrix, ...]:
        """In the order of their buffers, unless the problem is swapped."""
        return self.a, *self.weights, *self.second, *self.inputs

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
    def depth(self) -> int:
        """How much of K one tile sums, or is expected to."""
        if self.is_ragged_in_k:
            return ceil_div(self.part_depth or self.k, self.batch[0])
        return self.part_depth or self.k

    @property
    def matrices(self) -> int:
        return math.prod(self.batch)

    @property
    def layout(self) -> str:
        """In BLAS's letters for a row-major M × K times K × N: "t" is stored transposed."""
        return ("n" if self.a.is_row_major else "t") + ("t" if self.b.is_row_major else "n")

    @property
    def workspace_buffer(self) -> int:
        last = self.sinks[-1].matrix.buffer
        return last if self.part_depth else last + 1

    @property
    def swapped(self) -> Self:
        """The same work, seen as the transposed product."""
        return replace(self.with_results(lambda x: x.transposed), a=self.b, b=self.a)

    def with_results(self, change: Callable[[Matrix], Matrix]) -> Self:
        """Changes each matrix of the result's shape: the epilogue's inputs and its outputs."""
        outputs = (x._replace(matrix=change(x.matrix)) for x in self.outputs)
        return replace(self, inputs=tuple(map(change, self.inputs)), outputs=tuple(outputs))

    def numbered(self) -> Self:
        """Gives out the custom call's buffers, in this order. The workspace follows them."""
        numbers = itertools.count()

        def number(matrix: Matrix) -> Matrix:
            numbered, scales = replace(matrix, buffer=next(numbers)), matrix.scales
            return replace(
                numbered, scales=scales and scales._replace(matrix=number(scales.matrix))
            )

        def of_copies(x: Quantized) -> Quantized:
            straight, transposed = (y and number(y) for y in (x.straight, x.transposed))
            return x._replace(straight=straight, transposed=transposed)

        def of_groups(groups: Groups) -> Groups:
            sizes, *_ = itertools.islice(numbers, 1 + groups.gathers)
            return groups._replace(buffer=sizes)

        def with_scales(x: Matrix) -> Matrix:
            if not (x.packed and x.needs_decoding):
                return x
            first, *_ = itertools.islice(numbers, 1 + x.packed.packing.has_zero_points)
            return replace(x, packed=x.packed._replace(buffer=first))

        a, b, gate = number(self.a), number(self.b), self.gate and number(self.gate)
        return replace(
            self,
            second=tuple(map(number, self.second)),
            inputs=tuple(map(number, self.inputs)),
            groups=self.groups and of_groups(self.groups),
            a=a,
            b=with_scales(b),
            gate=gate and with_scales(gate),
            outputs=tuple(x._replace(matrix=number(x.matrix)) for x in self.outputs),
            reductions=tuple(x._replace(matrix=number(x.matrix)) for x in self.reductions),
            quantized=tuple(map(of_copies, self.quantized)),
        )

    def of_one_array(self) -> Self:
        """For a numbered problem whose `b` has been found to be `a`, or its conjugate."""
        is_hermitian = self.result.is_complex and self.a.conjugated != self.b.conjugated
        symmetry = Symmetry.HERMITIAN if is_hermitian else Symmetry.SYMMETRIC
        return replace(self, b=replace(self.b, buffer=self.a.buffer), symmetry=symmetry)

    def with_groups(self, groups: Groups) -> Self:
        def by_rows(x: Matrix) -> Matrix:
            """A group may start at any row, so one column must not pass for one aligned row."""
            return replace(x, column_stride=1) if groups.axis == "m" and x.columns == 1 else x

        return replace(self.with_results(by_rows), a=by_rows(self.a), groups=groups).numbered()

    def bytes_of(self, matrix: Matrix) -> int:
        return matrix.bytes_in(self.batch)
