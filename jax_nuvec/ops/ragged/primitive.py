"""The primitive behind `ragged_dot`: its types and its batching rule."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jax_nuvec.epilogue.evaluation import to_front, vary_like
from jax_nuvec.epilogue.translation import FLOATS
from jax_nuvec.ops.base.precision import in_common_dtype
from jax_nuvec.ops.base.primitive import define
from jax_nuvec.ops.ragged.lowering import RaggedLowering
from jax_nuvec.ops.ragged.reference import RaggedProduct, as_row_counts, result_shape
from jax_nuvec.ops.sharding.automatic_axes import differentiably_on_whole_sums


def multiply(product: RaggedProduct, a: jax.Array, b: jax.Array, sizes: jax.Array) -> jax.Array:
    counts = as_row_counts(sizes, a.shape[-2])
    if not {a.dtype, b.dtype} <= set(FLOATS):
        a, b = in_common_dtype(a, b, product.dtype)
    operands = vary_like([a, b, counts])
    return ragged_product_p.bind(*operands, product=product)


def multiply_groups(product: RaggedProduct, like: Any, *operands: jax.Array) -> jax.Array:
    """`like` is the result's type. The primitive never meets an explicit mesh axis."""
    return differentiably_on_whole_sums(functools.partial(multiply, product), like, *operands)


def _abstract_eval(a: Any, b: Any, sizes: Any, *, product: RaggedProduct) -> Any:
    shape = result_shape(product.form, a.shape, b.shape, sizes.shape)
    sharding = a.sharding.update(spec=jax.P())
    return a.update(shape=shape, dtype=product.dtype, weak_type=False, sharding=sharding)


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    return ragged_product_p.bind(*map(to_front, operands, axes), **params), 0


ragged_product_p = define(
    "nuvec_ragged_product", RaggedLowering, _batch, abstract_eval=_abstract_eval
)
