"""A ragged product in FP8, with any epilogue and gate.

FP8 tensor cores want K contiguous. So a weight's gradient reads transposed copies of the rows, in
which each group is padded to whole blocks: no tile and no block's scale spans two groups.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.epilogue.evaluation import Epilogue, vary_like
from jax_nuvec.gemm.matrix import SCALE_BLOCK
from jax_nuvec.gemm.problem import Rest
from jax_nuvec.ops.base.precision import resolve_precision
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.dot.lowering import notes_on_epilogue
from jax_nuvec.ops.fp8.dense import require_plain_layout
from jax_nuvec.ops.fp8.fused.primitive import multiply_fused
from jax_nuvec.ops.fp8.fused.reference import FusedScaled
from jax_nuvec.ops.fp8.layer import Arguments, Copies, Layer, unless_zero
from jax_nuvec.ops.fp8.quantize.gathering import quantize_rows
from jax_nuvec.ops.fp8.quantize.primitive import Stored, quantize_copies
from jax_nuvec.ops.fp8.quantize.reference import Quantization
from jax_nuvec.ops.fp8.recipes import Recipe
from jax_nuvec.ops.ragged.fused import Fused
from jax_nuvec.ops.ragged.fused_autodiff import biased
from jax_nuvec.ops.ragged.groups import Grouping, expanded, search, taken
from jax_nuvec.ops.ragged.primitive import multiply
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

    def quantize(self, array: jax.Array, indices: jax.Array, how: Quantization) -> Copies:
        if self.padded is None:
            return quantize_rows(array, indices, how)
        copies: Copies = {}
        for is_transposed in how.copies:
            own = taken(indices, self.padded.rows, -1) if is_transposed else indices
            copies |= quantize_rows(array, own, replace(how, copies=(is_transposed,)))
        return copies

    def unpadded(self, values: jax.Array) -> jax.Array:
        """The rows of a transposed copy, back in their places."""
        if self.padded is None:
            return values
        blank = jnp.zeros_like(values, shape=(self.counted.shape[0], values.shape[1]))
        return blank.at[self.padded.rows].set(values, mode="drop", wrap_negative_indices=False)

    def sum_in_groups(self, pair: Sequence[Stored], dtype: Any, options: Options) -> jax.Array:
        return sum_in_groups(pair[0], pair[1], (self.padded or self.grouping).sizes, dtype, options)


def sum_in_groups(a: Stored, b: Stored, sizes: Any, dtype: Any, options: Options) -> jax.Array:
    """A weight's gradient, from transposed copies in which each group is whole blocks."""
    return multiply_fused(FusedScaled(dtype, options, ragged="k"), *a, *b, sizes)[0]


def scaled_like(product: Fused, *, has_whole_blocks: bool) -> FusedScaled:
    """The same work on quantised operands, whose rows are in order."""
    outputs = tuple(x.primal for x in product.outputs)
    return FusedScaled(
        *(product.dtype, product.options, outputs, product.has_gate),
        ragged="m",
        rest=product.rest,
        per_group=product.per_group,
        row_sums=product.row_sums,
        has_whole_blocks=has_whole_blocks,
    )


def sum_of_products(
    product: FusedScaled, pairs: Sequence[Sequence[Stored]], grouping: Grouping
) -> jax.Array:
    """Each adds the result of the one before. Gathered rows are then summed by token."""
    total = list[jax.Array]()
    for a, b in pairs:
        total = multiply_fused(product, *a, *b, *total, grouping.sizes)
        product = replace(product, outputs=(biased(1),))
    return grouping.combined(total[0], product.options)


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
        x, weights, inputs = quantized
        own = replace(self.product, outputs=outputs, options=self.options)
        product = scaled_like(own, has_whole_blocks=rows.padded is None)
        return multiply_fused(product, *x, *sum(weights, ()), *inputs, rows.grouping.sizes)

    def _widened(self, rows: _Rows, arguments: Sequence[jax.Array]) -> list[jax.Array]:
        product, count = self.product, 1 + self.product.has_gate
        wide = product.bare(self.dtypes[0]).dtype
        inputs = product.by_rows(arguments[count:], rows.grouping.sizes, arguments[0].shape[0])
        return [*(x.astype(wide) for x in arguments[:count]), *inputs]

    def apply(self, rows: _Rows, *arguments: jax.Array) -> list[jax.Array]:
        return self.product.applied(self.outputs, self._widened(rows, arguments), rows.grouping)

    def in_kernel(self, rows: _Rows, *arguments: jax.Array) -> list[jax.Array]:
        acc, *others = self._widened(rows, arguments)
        if self.product.rest is Rest.ZERO and self.outputs[0].bias is not None:
            # Only a bias's gradient reads the rows past the groups.
            acc = jnp.where(rows.grouping.in_groups(acc.shape[0]), acc, lax.stop_gradient(acc))
        return [x.apply(acc, *others).astype(self.result_dtype) for x in self.outputs]

    def spread(self, rows: _Rows, place: int, x: jax.Array, like: jax.Array) -> jax.Array:
        if place in self.product.per_group:
            x = expanded(x, rows.grouping.sizes, like.shape[0], self.options, like.dtype)
        return (
            x
            if (x.shape, x.dtype) == (like.shape, like.dtype)
            else super().spread(rows, place, x, like)
        )

    def _without_fp8(self, rows: _Rows, form: Form, a: jax.Array, b: jax.Array) -> jax.Array:
        bare = RaggedProduct(
            form, resolve_precision(None, a.dtype), self.result_dtype, self.options
        )
        return multiply(bare, a, b, rows.grouping.sizes)

    def by_tangent_of_x(self, rows: _Rows, tangent: jax.Array, w: jax.Array) -> jax.Array:
        return self._without_fp8(rows, Form.NN, rows.grouping.gathered(tangent, self.options), w)

    def by_tangent_of_w(self, rows: _Rows, x: jax.Array, tangent: jax.Array) -> jax.Array:
        return self._without_fp8(rows, self.product.form, rows.unpadded(x.T), tangent)

    def gradient_of_x(
        self, rows: _Rows, pairs: Sequence[Sequence[Stored]], dtype: Any
    ) -> jax.Array:
        product = FusedScaled(dtype, self.options, ragged="m", has_whole_blocks=rows.padded is None)
        return sum_of_products(product, pairs, rows.grouping)

    def gradient_of_w(self, rows: _Rows, pair: Sequence[Stored], dtype: Any) -> jax.Array:
        return rows.sum_in_groups(pair, dtype, self.options)


@dataclass(frozen=True, kw_only=True)
class Fp8Fused(Fused):
    """`bind` runs it in FP8. No primitive holds it."""

    recipe: Recipe
    is_padded: bool = False
    """Whether each group is whole blocks, so that one pass makes both copies of its rows."""

    def bind(self, *operands: jax.Array) -> list[jax.Array]:
        require_plain_layout(self)
        given, grouping = self.apart(vary_like(operands))
        x, weights, _ = given
        length = (x if grouping.tokens is None else grouping.tokens).shape[0]
        options = self.options.noting(*notes_on_epilogue(self))
        how = self.recipe, (False, self.form is Form.NN), (x.dtype, weights[0].dtype), self.dtype
        rows = _Rows.of(grouping, length, is_padded=self.is_padded)
        return _RaggedLayer(*how, options, self.outputs, self)(rows, Arguments(*given))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _along_rows(recipe: Recipe, product: RaggedProduct, a: Any, b: Any, sizes: Any) -> jax.Array:
    """The form of a weight's gradient, TN. Its derivatives run without FP8."""
    rows = _Rows.of(Grouping(sizes), a.shape[0], is_padded=False)
    hows = (Quantization(*role[:2], product.options, (True,)) for role in recipe)
    pair = [rows.quantize(x, rows.counted, y)[True] for x, y in zip((a, b), hows, strict=False)]
    return rows.sum_in_groups(pair, product.dtype, product.options)


def _jvp_along_rows(recipe: Recipe, product: RaggedProduct, primals: Any, tangents: Any) -> Any:
    (a, b, sizes), (da, db, _) = primals, unless_zero(tangents)
    result = _along_rows(recipe, product, *primals)
    plain = replace(product, options=product.options.noting("not FP8, since it is a derivative"))
    pairs = [(x, y) for x, y in ((da, b), (a, db)) if x is not None and y is not None]
    return result, functools.reduce(jnp.add, (multiply(plain, *x, sizes) for x in pairs))


_along_rows.defjvp(_jvp_along_rows, symbolic_zeros=True)


def multiply_groups_in_fp8(
    recipe: Recipe, product: RaggedProduct, like: Any, *operands: jax.Array
) -> jax.Array:
    """As `multiply_groups`."""

    def run(*given: jax.Array) -> jax.Array:
        a, b, sizes = vary_like([*given[:2], as_row_counts(given[2], given[0].shape[0])])
        if product.form is Form.TN:
            return _along_rows(recipe, product, a, b, sizes)
        return Fp8Fused.like(product, recipe=recipe).bind(a, b, sizes)[0]

    return differentiably_on_whole_sums(run, like, *operands)
