"""A ragged product in FP8, with any epilogue and gate.

FP8 tensor cores want K contiguous. So a weight's gradient reads transposed copies of the rows, in
which each group is padded to whole blocks: no tile and no block's scale spans two groups.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.epilogue.evaluation import Epilogue, vary_like
from jax_nuvec.gemm.problem import SCALE_BLOCK
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.dot.lowering import notes_on_epilogue
from jax_nuvec.ops.fp8.dense import require_plain_layout
from jax_nuvec.ops.fp8.fused.primitive import multiply_fused
from jax_nuvec.ops.fp8.fused.reference import FusedScaled
from jax_nuvec.ops.fp8.layer import Arguments, Copies, Layer
from jax_nuvec.ops.fp8.quantize.gathering import quantize_rows
from jax_nuvec.ops.fp8.quantize.primitive import Stored, quantize_copies
from jax_nuvec.ops.fp8.quantize.reference import Quantization
from jax_nuvec.ops.fp8.recipes import Recipe
from jax_nuvec.ops.ragged.fused import Fused
from jax_nuvec.ops.ragged.fused_autodiff import biased
from jax_nuvec.ops.ragged.groups import Grouping, search, taken
from jax_nuvec.ops.ragged.reference import Form, RaggedProduct, as_row_counts, group_ends
from jax_nuvec.ops.sharding.automatic_axes import differentiably_on_whole_sums


class Padded(NamedTuple):
    sizes: jax.Array
    rows: jax.Array
    """For each place, its row, or -1."""


def in_whole_blocks(sizes: jax.Array, length: int) -> Padded:
    """It has room for any sizes of groups of `length` rows."""
    ends = group_ends(sizes, length)
    sizes = jnp.diff(ends, prepend=ends.dtype.type(0))
    padded = -(-sizes // SCALE_BLOCK) * SCALE_BLOCK
    busy = jax.core.min_dim(sizes.shape[0], length)
    blocks = (length + (SCALE_BLOCK - 1) * busy) // SCALE_BLOCK
    (places,) = vary_like([jnp.arange(blocks * SCALE_BLOCK, dtype=np.int32)], sizes)
    places, padded_ends = places.reshape(blocks, SCALE_BLOCK), padded.cumsum(dtype=np.int32)
    groups = search(padded_ends, places[:, :1], "right")
    rows = places + taken((ends - sizes) - (padded_ends - padded), groups, 0)
    return Padded(padded, jnp.where(rows < taken(ends, groups, 0), rows, -1).ravel())


class _Rows(NamedTuple):
    grouping: Grouping
    counted: jax.Array
    """Each row's own index, or -1 if it is in no group or has no token."""
    padded: Padded | None
    """None if the groups are whole blocks already."""

    @classmethod
    def of(cls, grouping: Grouping, length: int, *, is_padded: bool) -> Self:
        counts = grouping.in_groups(length) if grouping.tokens is None else grouping.tokens >= 0
        (places,) = vary_like([lax.iota(np.int32, length)], grouping.sizes)
        padded = None if is_padded else in_whole_blocks(grouping.sizes, length)
        return cls(grouping, jnp.where(counts[:, 0], places, -1), padded)

    @property
    def in_place(self) -> Self:
        return self._replace(grouping=Grouping(self.grouping.sizes))

    def quantize(self, array: jax.Array, indices: jax.Array, how: Quantization) -> Copies:
        if self.padded is None:
            return quantize_rows(array, indices, how)
        copies: Copies = {}
        for is_transposed in how.copies:
            own = taken(indices, self.padded.rows, -1) if is_transposed else indices
            copies |= quantize_rows(array, own, replace(how, copies=(is_transposed,)))
        return copies

    def sum_in_groups(self, pair: Sequence[Stored], dtype: Any, options: Options) -> jax.Array:
        sizes = (self.padded or self.grouping).sizes
        return multiply_fused(FusedScaled(dtype, options, ragged="k"), *pair[0], *pair[1], sizes)[0]


@dataclass(frozen=True)
class _RaggedLayer(Layer):
    product: Fused

    def quantize(self, rows: _Rows, name: str, array: jax.Array, *copies: bool) -> Copies:
        how = Quantization(*self.role(name)[:2], self.options, copies)
        if name == "w":
            return quantize_copies(array, replace(how, separate_axes=1))
        tokens = rows.grouping.tokens if name == "x" else None
        return rows.quantize(array, rows.counted if tokens is None else tokens[:, 0], how)

    def multiply(
        self, rows: _Rows, outputs: tuple[Epilogue, ...], quantized: Arguments
    ) -> list[jax.Array]:
        (x, weights, inputs), own = quantized, self.product
        how = self.result_dtype, self.options, tuple(y.primal for y in outputs), own.has_gate
        product = FusedScaled(*how, ragged="m", rest=own.rest, per_group=own.per_group)
        return multiply_fused(product, *x, *sum(weights, ()), *inputs, rows.grouping.sizes)

    def apply(self, rows: _Rows, *arguments: jax.Array) -> list[jax.Array]:
        product, count = self.product, 1 + self.product.has_gate
        wide = product.bare(self.dtypes[0]).dtype
        inputs = product.by_rows(arguments[count:], rows.grouping.sizes, arguments[0].shape[0])
        given = [*(x.astype(wide) for x in arguments[:count]), *inputs]
        return product.applied(self.outputs, given, rows.grouping)

    def gradient_of_x(
        self, rows: _Rows, pairs: Sequence[Sequence[Stored]], dtype: Any
    ) -> jax.Array:
        product, total = FusedScaled(dtype, self.options, ragged="m"), list[jax.Array]()
        for a, b in pairs:
            total = multiply_fused(product, *a, *b, *total, rows.grouping.sizes)
            product = replace(product, outputs=(biased(1),))
        return rows.grouping.combined(total[0], self.options)

    def gradient_of_w(self, rows: _Rows, pair: Sequence[Stored], dtype: Any) -> jax.Array:
        return rows.sum_in_groups(pair, dtype, self.options)


@dataclass(frozen=True)
class _CombiningLayer(_RaggedLayer):
    """A bare product whose rows are summed by token. Quantising gathers its cotangent."""

    def quantize(self, rows: _Rows, name: str, array: jax.Array, *copies: bool) -> Copies:
        if name != "cotangent":
            return super().quantize(rows.in_place, name, array, *copies)
        assert rows.grouping.tokens is not None
        how = Quantization(*self.role(name)[:2], self.options, copies)
        return rows.quantize(array, rows.grouping.tokens[:, 0], how)

    def multiply(
        self, rows: _Rows, outputs: tuple[Epilogue, ...], quantized: Arguments
    ) -> list[jax.Array]:
        (result,) = super().multiply(rows, outputs, quantized)
        return [rows.grouping.combined(result, self.options)]

    def gradient_of_x(
        self, rows: _Rows, pairs: Sequence[Sequence[Stored]], dtype: Any
    ) -> jax.Array:
        return super().gradient_of_x(rows.in_place, pairs, dtype)


@dataclass(frozen=True, kw_only=True)
class Fp8Fused(Fused):
    """`bind` runs it in FP8. No primitive holds it."""

    recipe: Recipe
    is_padded: bool = False
    """Whether each group is whole blocks, so that one pass makes both copies of its rows."""

    def bind(self, *operands: jax.Array) -> list[jax.Array]:
        require_plain_layout(self)
        given, grouping = self.apart(vary_like(operands))
        return self._run(_RaggedLayer, Arguments(*given), grouping)

    def combined(self, x: jax.Array, w: jax.Array, grouping: Grouping) -> jax.Array:
        """For each token, the sum of its rows of the bare product."""
        x, w, *indices = vary_like([x, w, *grouping.operands])
        return self._run(_CombiningLayer, Arguments(x, [w]), Grouping(*indices))[0]

    def _run(
        self, layer: type[_RaggedLayer], given: Arguments, grouping: Grouping
    ) -> list[jax.Array]:
        x, weights, _ = given
        length = (x if grouping.tokens is None else grouping.tokens).shape[0]
        options = self.options.noting(*notes_on_epilogue(self))
        how = self.recipe, (False, self.form is Form.NN), (x.dtype, weights[0].dtype), self.dtype
        rows = _Rows.of(grouping, length, is_padded=self.is_padded)
        return layer(*how, options, self.outputs, self)(rows, given)


def multiply_groups_in_fp8(
    recipe: Recipe, product: RaggedProduct, like: Any, *operands: jax.Array
) -> jax.Array:
    """As `multiply_groups`. A weight's gradient, whose form is TN, has no derivative of its own."""

    def multiply(*given: jax.Array) -> jax.Array:
        a, b, sizes = vary_like([*given[:2], as_row_counts(given[2], given[0].shape[0])])
        if product.form is not Form.TN:
            return Fp8Fused.like(product, recipe=recipe).bind(a, b, sizes)[0]
        rows = _Rows.of(Grouping(sizes), a.shape[0], is_padded=False)
        hows = (Quantization(*role[:2], product.options, (True,)) for role in recipe)
        pair = [rows.quantize(x, rows.counted, y)[True] for x, y in zip((a, b), hows, strict=False)]
        return rows.sum_in_groups(pair, product.dtype, product.options)

    return differentiably_on_whole_sums(multiply, like, *operands)
