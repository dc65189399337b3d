"""The primitive behind `fp8.scaled_matmul`: how it is bound and mapped."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jax_nuvec.epilogue.evaluation import to_front, vary_like
from jax_nuvec.ops.base.primitive import define
from jax_nuvec.ops.fp8.base import define_no_derivative
from jax_nuvec.ops.fp8.scaled.lowering import ScaledLowering
from jax_nuvec.ops.fp8.scaled.reference import ScaledProduct


def with_rank(x: jax.Array, rank: int) -> jax.Array:
    return lax.expand_dims(x, range(rank - x.ndim))


def multiply_scaled(product: ScaledProduct, *operands: jax.Array) -> jax.Array:
    rank = max(x.ndim for x in operands)
    ranked = vary_like([with_rank(x, rank) for x in operands])
    return scaled_product_p.bind(*ranked, product=product)


def dimension_numbers(a: Any, b: Any) -> lax.DotDimensionNumbers:
    """As lax would have them: an axis along which one operand is shared is no batch axis."""
    batch = [axis for axis in range(a.ndim - 2) if 1 not in (a.shape[axis], b.shape[axis])]
    return ((a.ndim - 1,), (b.ndim - 1,)), (tuple(batch), tuple(batch))


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], *, product: ScaledProduct) -> Any:
    return multiply_scaled(product, *map(to_front, operands, axes)), 0


scaled_product_p = define("nuvec_scaled_product", ScaledLowering, _batch)
define_no_derivative(scaled_product_p)
