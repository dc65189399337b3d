"""On explicit axes the types say where every array lies, so a product becomes a `shard_map`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jax_nuvec.jaxprs.views import shape_of
from jax_nuvec.ops.sharding.layouts import Layout, Spread
from jax_nuvec.ops.sharding.shards import Sharded, ShardedViews, StoredLabels


def mesh_of(ctx: Any) -> AbstractMesh:
    meshes = [aval.sharding.mesh for aval in (*ctx.avals_out, *ctx.avals_in)]
    return next((x for x in meshes if not x.empty), jax.sharding.get_abstract_mesh())


def if_explicit(ctx: Any) -> AbstractMesh | None:
    """The mesh, if its axes that matter are explicit, or explicit and manual."""
    mesh = mesh_of(ctx)
    kinds = {kind for kind, size in zip(mesh.axis_types, mesh.axis_sizes, strict=True) if size > 1}
    return mesh if kinds - {AxisType.Manual} == {AxisType.Explicit} else None


def spread_of(aval: Any, labels: StoredLabels, mesh: AbstractMesh) -> Spread:
    entries = (x if isinstance(x, tuple) else (x,) for x in aval.sharding.spec.partitions)
    return {
        label: tuple(axis for axis in axes if axis is not None and mesh.shape[axis] > 1)
        for label, axes in zip(labels, entries, strict=True)
        if label is not None
    }


def spreads_of(sharded: ShardedViews, mesh: AbstractMesh) -> list[Spread]:
    pairs = zip(sharded.avals, sharded.contraction.of_operands(len(sharded.avals)), strict=True)
    return [spread_of(aval, labels, mesh) for aval, labels in pairs]


def layout_of(sharded: ShardedViews, mesh: AbstractMesh) -> Layout:
    return sharded.layout(mesh.shape, spreads_of(sharded, mesh))


def lower(
    ctx: Any, sources: Sequence[Any], sharded: Sharded, layout: Any, mesh: AbstractMesh
) -> Any:
    specs = sharded.specs(layout)
    in_specs, out_specs = specs[: len(sources)], specs[len(sources) :]
    on_shards = jax.shard_map(
        lambda *shards: jax.tree.leaves(sharded.run(layout, *shards)),
        in_specs=tuple(in_specs),
        out_specs=out_specs,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )

    def call(*arrays: jax.Array) -> list[jax.Array]:
        return jax.reshard(on_shards(*arrays), [aval.sharding.spec for aval in ctx.avals_out])

    # XLA moves each source from where it lies to where shard_map takes it.
    avals = [
        jax.core.ShapedArray(shape_of(source), aval.dtype, sharding=NamedSharding(mesh, spec))
        for source, aval, spec in zip(sources, sharded.avals, in_specs, strict=False)
    ]
    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(call)(ctx.replace(avals_in=avals), *sources)
