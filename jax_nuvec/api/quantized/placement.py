"""Keeps an array's explicit sharding through reshapes and gathers that JAX would refuse."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_nuvec.ops.sharding.automatic_axes import on_whole_sums


def sharded_like_first(function: Callable[..., Any], *arrays: jax.Array) -> Any:
    """Results have the first array's rank, and its sharding where they and the first divide."""
    avals = list(map(jax.typeof, arrays))
    if not any(x for aval in avals for x in aval.sharding.spec.partitions):
        return function(*arrays)
    types = jax.eval_shape(function, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals))
    sharding, first = avals[0].sharding, jax.tree.leaves(types)[0]

    def if_even(axes: Any, *sizes: int) -> Any:
        parts = math.prod(sharding.mesh.shape[x] for x in jax.tree.leaves(axes))
        return None if any(size % parts for size in sizes) else axes

    def like(x: Any) -> Any:
        spec = jax.P(*map(if_even, sharding.spec.partitions, x.shape, first.shape))
        return avals[0].update(shape=x.shape, dtype=x.dtype, sharding=sharding.update(spec=spec))

    return on_whole_sums(function, jax.tree.map(like, types), *arrays)


def take_rows(x: jax.Array, rows: jax.Array, *, inverse: bool = False) -> jax.Array:
    """`rows` is [..., K, 1], and `inverse` takes its inverse permutation."""

    def take(x: jax.Array, rows: jax.Array) -> jax.Array:
        return jnp.take_along_axis(x, jnp.argsort(rows, -2) if inverse else rows, -2)

    return sharded_like_first(take, x, rows)
