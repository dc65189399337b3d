"""Divides work on independent tokens over a mesh, as it is traced."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh

from jax_nuvec.epilogue.evaluation import vary_like
from jax_nuvec.ops.sharding.automatic_axes import differentiably_on_whole_sums
from jax_nuvec.ops.sharding.sharded_call import ShardedCall, mapped_axes

OnDevice = Callable[..., jax.Array]
"""Takes a device's tokens, a pytree of arrays that all share, and notes for `explain`."""


def _mesh_of(arrays: Sequence[jax.Array]) -> AbstractMesh:
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    return next((x for x in meshes if not x.empty), jax.sharding.get_abstract_mesh())


def _dividing(mesh: AbstractMesh, count: Any) -> tuple[Any, ...]:
    """The automatic axes, in order, that leave equal shares and that no `vmap` has taken."""
    axes: tuple[Any, ...] = ()
    taken = mapped_axes(mesh)
    for axis in (x for x in mesh.auto_axes if x not in taken):
        if isinstance(count, int) and count % math.prod(mesh.shape[x] for x in (*axes, axis)) == 0:
            axes += (axis,)
    return axes


def may_be_sharded(arrays: Sequence[jax.Array]) -> bool:
    """Over a mesh on which XLA can divide each product, as it cannot inside a `shard_map`."""
    mesh = _mesh_of(arrays)
    if mesh.manual_axes or mesh.size <= 1:
        return False
    if mesh.explicit_axes:
        named = jax.tree.leaves([jax.typeof(x).sharding.spec.partitions for x in arrays])
        return any(mesh.shape[axis] > 1 for axis in named)
    return True


def by_products(
    run: OnDevice, of_tokens: Sequence[jax.Array], shared: Mapping[str, Any]
) -> jax.Array:
    """As `by_tokens`, but weights stay where they are, and each product is divided by itself."""
    leaves, structure = jax.tree.flatten((of_tokens, shared))

    def on_mesh(*leaves: jax.Array) -> jax.Array:
        return run(*jax.tree.unflatten(structure, leaves), ["the tokens go to the weights' shards"])

    return differentiably_on_whole_sums(on_mesh, jax.typeof(of_tokens[0]), *leaves)


def by_tokens(
    run: OnDevice, of_tokens: Sequence[jax.Array], shared: Mapping[str, Any]
) -> jax.Array:
    """All but the last axis of `of_tokens` count tokens. The result is like the first of them.

    Explicit axes divide them as they do the first. Where all are automatic, nothing says which
    divide them, so all do.
    """
    x, mesh = of_tokens[0], _mesh_of([*of_tokens, *jax.tree.leaves(shared)])
    axes = set(mesh.axis_names) - set(mesh.manual_axes)
    if all(mesh.shape[axis] == 1 for axis in axes) and not mesh.explicit_axes:
        return run(of_tokens, shared, ())
    if mesh.explicit_axes:
        own = jax.typeof(x).sharding.spec
        spec = jax.P(*own.partitions[: x.ndim - 1])
    else:
        count = math.prod(x.shape[:-1])
        of_tokens = [y.reshape(count, y.shape[-1]) for y in of_tokens]
        spec = jax.P(_dividing(mesh, count) or None)
    notes = ["one device's tokens, with every expert"]

    @jax.jit
    def on_mesh(of_tokens: Sequence[jax.Array], shared: Mapping[str, Any]) -> jax.Array:
        if mesh.explicit_axes:
            of_tokens, shared = jax.reshard(of_tokens, spec), jax.reshard(shared, jax.P())
        leaves, structure = jax.tree.flatten((of_tokens, shared))
        operands = vary_like(leaves)
        (result,) = ShardedCall(
            lambda *shards: [run(*jax.tree.unflatten(structure, shards), notes)],
            mesh,
            in_specs=[spec if i < len(of_tokens) else jax.P() for i in range(len(leaves))],
            out_specs=[spec],
            out_types=[jax.typeof(operands[0])],
        ).bind(*operands)
        return jax.reshard(result, own) if mesh.explicit_axes else result.reshape(x.shape)

    with jax.sharding.use_abstract_mesh(mesh):
        return on_mesh(of_tokens, shared)
