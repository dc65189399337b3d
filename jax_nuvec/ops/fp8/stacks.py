"""The operands of an FP8 product, with one leading axis."""

import math

import jax
import jax.numpy as jnp

from jax_nuvec.gemm.backends.cublaslt import Shape
from jax_nuvec.ops.fp8.scales import repeated


def as_stacks(shape: Shape, *operands: jax.Array) -> list[jax.Array]:
    """Of rank 3, each with one matrix or with all. Axes along which b is shared join a's rows."""
    a, b, a_scale, b_scale, *addend = operands
    kept = len(shape) - 2
    while kept and b.shape[kept - 1] == b_scale.shape[kept - 1] == 1:
        kept -= 1

    def stacked(x: jax.Array, rows: Shape) -> jax.Array:
        outer = x.shape[:kept] if math.prod(x.shape[:kept]) == 1 else shape[:kept]
        whole = jnp.broadcast_to(x, (*outer, *rows, x.shape[-1]))
        return whole.reshape(math.prod(outer), math.prod(rows), x.shape[-1])

    def as_it_is(x: jax.Array) -> jax.Array:
        return stacked(x, x.shape[kept:-1])

    def like_a(x: jax.Array) -> jax.Array:
        if math.prod(shape[kept:-2]) == 1 or math.prod(x.shape[kept:-1]) == 1:
            return as_it_is(x)
        return stacked(repeated(x, -2, shape[-2]), shape[kept:-1])

    a = stacked(a, shape[kept:-1])
    return [a, as_it_is(b), like_a(a_scale), as_it_is(b_scale), *map(like_a, addend)]
