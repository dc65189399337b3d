"""A `shard_map` over all of a mesh's free axes, which also works where JAX's own fails.

JAX's refuses the axes of an enclosing `vmap`. Inside another `shard_map` it cannot be
differentiated, since it divides its residuals over the outer one's axes too. In those places the
call is a primitive, whose derivatives have no residuals and recompute what they need.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh

from jax_nuvec.epilogue.evaluation import of_chosen, tangent_of, vary_over
from jax_nuvec.jaxprs.eager import define_eager_call
from jax_nuvec.jaxprs.pruning import call_pruned


def mapped_axes(mesh: AbstractMesh) -> set[Any]:
    """The free axes that enclosing `vmap`s divide their batches over.

    JAX shows them only in a `shard_map`: it leaves the explicit ones out of its default axes, and
    a value that `vmap` broadcasts there varies over every `spmd_axis_name`.
    """
    found: set[Any] = set()

    def probe() -> None:
        broadcast = jax.vmap(lambda: jnp.zeros(()), axis_size=1)()
        found.update(jax.typeof(broadcast).manual_axis_type.varying)
        found.update(set(mesh.axis_names) - set(jax.sharding.get_abstract_mesh().manual_axes))

    with jax.sharding.use_abstract_mesh(mesh):
        jax.make_jaxpr(jax.shard_map(probe, in_specs=(), out_specs=None))()
    return found - set(mesh.manual_axes)


def _axes_in(specs: Sequence[jax.P]) -> set[Any]:
    return set(jax.tree.leaves([spec.partitions for spec in specs]))


@dataclass(frozen=True, eq=False, repr=False)
class ShardedCall:
    function: Callable[..., list[jax.Array]]
    """Takes one device's shards, and closes over no tracer. Its results are floats."""
    mesh: AbstractMesh
    in_specs: Sequence[jax.P]
    out_specs: Sequence[jax.P]
    out_types: Sequence[Any]

    def __repr__(self) -> str:
        return f"{list(self.in_specs)} -> {list(self.out_specs)}"

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(self.mesh):
            return jax.shard_map(
                self.function,
                in_specs=tuple(self.in_specs),
                out_specs=list(self.out_specs),
                axis_names=set(self.mesh.axis_names) - set(self.mesh.manual_axes),
            )(*operands)

    def bind(self, *operands: jax.Array) -> list[jax.Array]:
        if self.mesh.manual_axes or mapped_axes(self.mesh) - _axes_in(self.in_specs):
            return sharded_call_p.bind(*operands, call=self)
        return self(*operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: ShardedCall) -> Any:
    moving, count = [i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)], len(primals)

    def tangent(*shards: jax.Array) -> list[jax.Array]:
        changes = dict(zip(moving, shards[count:], strict=True))
        return tangent_of(call.function, shards[:count], changes)

    in_specs = [*call.in_specs, *(call.in_specs[i] for i in moving)]
    linear = replace(call, function=tangent, in_specs=in_specs)
    changes = sharded_call_p.bind(*primals, *(tangents[i] for i in moving), call=linear)
    return sharded_call_p.bind(*primals, call=call), changes


def _transpose(given: Sequence[Any], *operands: Any, call: ShardedCall) -> list[Any]:
    """Zeros stand in for the linear operands, so that each device sees their types."""
    linear, count = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)], len(operands)

    def cotangents(*shards: jax.Array) -> list[jax.Array]:
        function = of_chosen(call.function, shards[:count], linear)
        return list(
            jax.linear_transpose(function, *(shards[i] for i in linear))(list(shards[count:]))
        )

    transposed = ShardedCall(
        cotangents,
        call.mesh,
        in_specs=[*call.in_specs, *call.out_specs],
        out_specs=[call.in_specs[i] for i in linear],
        out_types=[operands[i].aval for i in linear],
    )
    known = (ad.zeros_like_aval(x.aval) if i in linear else x for i, x in enumerate(operands))
    found = sharded_call_p.bind(*known, *map(ad.instantiate_zeros, given), call=transposed)
    return list(map(dict(zip(linear, found, strict=True)).get, range(count)))


def _batch(
    axis_data: Any, operands: Sequence[Any], axes: Sequence[Any], *, call: ShardedCall
) -> Any:
    """Each device maps the function over its own part of the batch."""
    if all(axis is None for axis in axes):
        return sharded_call_p.bind(*operands, call=call), [None] * len(call.out_specs)
    explicit = axis_data.explicit_mesh_axis
    entry = explicit or axis_data.spmd_name

    def function(*shards: jax.Array) -> list[jax.Array]:
        # Or a transposed function would sum each example's gradients over the batch's devices.
        own = (vary_over(x, _axes_in([jax.P(entry)])) for x in shards)
        return jax.vmap(call.function, tuple(None if axis is None else 0 for axis in axes))(*own)

    def spec_of(spec: jax.P) -> jax.P:
        return jax.P(entry, *spec.partitions)

    def type_of(aval: Any) -> Any:
        sharding = aval.sharding.update(spec=jax.P(explicit, *aval.sharding.spec.partitions))
        return aval.update(shape=(axis_data.size, *aval.shape), sharding=sharding)

    pairs = zip(call.in_specs, axes, strict=True)
    mapped = ShardedCall(
        function,
        call.mesh,
        in_specs=[spec if axis is None else spec_of(spec) for spec, axis in pairs],
        out_specs=list(map(spec_of, call.out_specs)),
        out_types=list(map(type_of, call.out_types)),
    )
    leading = (
        x if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    )
    return mapped.bind(*leading), [0] * len(call.out_specs)


def _lowered(*operands: jax.Array, call: ShardedCall) -> list[jax.Array]:
    return call_pruned(call, *operands)


sharded_call_p = Primitive("nuvec_sharded_call")
sharded_call_p.multiple_results = True
sharded_call_p.def_abstract_eval(lambda *_, call: list(call.out_types))
define_eager_call(sharded_call_p, dict)
mlir.register_lowering(sharded_call_p, mlir.lower_fun(_lowered))
ad.primitive_jvps[sharded_call_p] = _jvp
ad.primitive_transposes[sharded_call_p] = _transpose
batching.fancy_primitive_batchers[sharded_call_p] = _batch
