"""The primitive that takes tokens to their experts' rows and back. It is its own transpose."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_nuvec.epilogue.evaluation import vary_like
from jax_nuvec.ops.base.primitive import define
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.gather_sum.lowering import GatherSum, GatherSumLowering


def gather_sum(
    source: jax.Array, indices: jax.Array, inverse: jax.Array, options: Options
) -> jax.Array:
    return gather_sum_p.bind(*vary_like([source, indices, inverse]), how=GatherSum(options))


def _transpose(cotangent: Any, _: Any, indices: Any, inverse: Any, *, how: GatherSum) -> list[Any]:
    return [gather_sum(ad.instantiate_zeros(cotangent), inverse, indices, how.options), None, None]


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], *, how: GatherSum) -> Any:
    """The examples' rows lie end to end."""
    source, indices, inverse = jax.vmap(lambda *x: x, tuple(axes))(*operands)

    def shifted(x: jax.Array, rows: int) -> jax.Array:
        starts = rows * lax.broadcasted_iota(x.dtype, x.shape, 0)
        return lax.collapse(jnp.where(x < 0, x, x + starts), 0, 2)

    moved = shifted(indices, source.shape[1]), shifted(inverse, indices.shape[1])
    sums = gather_sum(lax.collapse(source, 0, 2), *moved, how.options)
    return sums.reshape(*indices.shape[:2], source.shape[2]), 0


gather_sum_p = define("nuvec_gather_sum", GatherSumLowering, _batch)
ad.defjvp(
    gather_sum_p,
    lambda tangent, _, indices, inverse, how: gather_sum(tangent, indices, inverse, how.options),
    None,
    None,
)
ad.primitive_transposes[gather_sum_p] = _transpose
