"""A product as the kernels see it: a batch of strided matrices."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple, Self

from jax_nuvec.gemm.matrix import ITEM_BYTES, Matrix, ceil_div, round_up

MAX_BATCH_AXES = 3
"""As many as a tensor map has room for. Splitting K may add one."""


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
