"""Runs work on an explicit mesh as if its axes were automatic."""

import functools
from collections.abc import Callable
from typing import Any

import jax


def _on_automatic_axes(function: Callable[..., Any], likes: Any, *operands: jax.Array) -> Any:
    shardings = jax.tree.map(lambda like: like.sharding, likes)
    meshes = (x.mesh for x in jax.tree.leaves(shardings) if not x.mesh.empty)
    if not (axes := next(meshes, jax.sharding.get_abstract_mesh()).explicit_axes):
        return function(*operands)
    # A type that names no mesh is that of an array that every device holds.
    shardings = jax.tree.map(lambda x: x.spec if x.mesh.empty else x, shardings)
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)(*operands)


def _plain(aval: Any) -> Any:
    sharding = aval.sharding
    return aval.update(sharding=sharding.update(spec=jax.P(*sharding.spec.partitions)))


def _placed_like(x: jax.Array, like: Any) -> jax.Array:
    given, wanted = jax.typeof(x).sharding.spec, like.sharding.spec
    is_placed = (given.reduced, given.unreduced) == (wanted.reduced, wanted.unreduced)
    return x if is_placed else jax.reshard(x, like.sharding)


def on_whole_sums(function: Callable[..., Any], likes: Any, *operands: jax.Array) -> Any:
    """For work that explicit axes would forbid. The results are sharded as `likes` are.

    Unreduced arrays are summed first, or a whole sum would be taken for each device's part of it.
    """
    plain = (_placed_like(x, _plain(jax.typeof(x))) for x in operands)
    results = _on_automatic_axes(function, jax.tree.map(_plain, likes), *plain)
    return jax.tree.map(_placed_like, results, likes)


def differentiably_on_whole_sums(
    function: Callable[..., Any], likes: Any, *operands: jax.Array
) -> Any:
    """JAX cannot save what was made on automatic axes across a shard_map that leaves them explicit.

    There the backward pass makes it again.
    """
    whole = functools.partial(on_whole_sums, function, likes)
    mesh = jax.tree.leaves(likes)[0].sharding.mesh
    return (jax.checkpoint(whole) if mesh.manual_axes and mesh.explicit_axes else whole)(*operands)
