"""On automatic axes XLA places the arrays as it compiles, and then asks for each device's work."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jax_nuvec.jaxprs.views import shape_of
from jax_nuvec.ops.base.lowering import Call, Lowering, NoShardedKernel, is_partitioned_by_xla
from jax_nuvec.ops.base.records import is_recording
from jax_nuvec.ops.sharding.explicit_mesh import mesh_of
from jax_nuvec.ops.sharding.fingerprint import fingerprint
from jax_nuvec.ops.sharding.layouts import MeshAxes
from jax_nuvec.ops.sharding.shards import Sharded, StoredLabels
from jax_nuvec.runtime.stacking import needs_barriers


def _devices(ctx: Any) -> tuple[Any, ...]:
    """A lowering is not told which devices it is for. Any will do, since only places count."""
    backend = ctx.module_context.backend
    devices = backend.devices() if backend else jax.devices()
    return tuple(devices[: ctx.module_context.axis_context.num_devices])


def require_support(ctx: Any) -> None:
    """Raises where `custom_partitioning` cannot serve."""
    is_in_shard_map = isinstance(ctx.module_context.axis_context, mlir.SPMDAxisContext)
    if is_in_shard_map or mesh_of(ctx).explicit_axes:
        raise NoShardedKernel("it is sharded over a mesh in which only some axes are automatic")
    if ctx.module_context.lowering_parameters.for_export:
        raise NoShardedKernel("a kernel on an automatic mesh cannot be exported")
    if not getattr(jax.config, "jax_use_shardy_partitioner", True):
        raise NoShardedKernel("a kernel on an automatic mesh needs jax_use_shardy_partitioner")


def _require_devices(ctx: Any) -> None:
    if len(_devices(ctx)) != ctx.module_context.axis_context.num_devices:
        raise NoShardedKernel("the mesh's devices are absent")


def mesh_notes(ctx: Any) -> tuple[str, ...]:
    return ("the whole shape: XLA picks the shards later",) if is_partitioned_by_xla(ctx) else ()


def _prime_shapes(count: int) -> Iterator[tuple[int, ...]]:
    """Every mesh of this many devices is one of these with some axes joined."""
    if count == 1:
        yield ()
    for size in range(2, count + 1):
        if count % size == 0 and all(size % x for x in range(2, math.isqrt(size) + 1)):
            yield from ((size, *rest) for rest in _prime_shapes(count // size))


def _shard_numbers(array: Any, devices: Sequence[Any]) -> list[np.ndarray]:
    """For each axis of the array, which of its shards each device holds."""
    slices = array.sharding.devices_indices_map((len(devices),) * array.ndim)
    starts = ([slices[device][axis].start or 0 for device in devices] for axis in range(array.ndim))
    return [np.unique(x, return_inverse=True)[1] for x in starts]


def _mesh_axes(numbers: np.ndarray, shape: tuple[int, ...]) -> MeshAxes | None:
    """The axes of a mesh of this shape that number the shards so, if there are such."""
    grid, places = numbers.reshape(shape), np.indices(shape)
    steps = {axis: grid.take(1, axis).flat[0] for axis in range(len(shape))}
    axes = sorted((axis for axis in steps if steps[axis]), key=lambda axis: -steps[axis])
    expected = functools.reduce(lambda outer, axis: outer * shape[axis] + places[axis], axes, 0)
    return tuple(map(str, axes)) if np.all(grid == expected) else None


def _recover_mesh(
    arrays: Sequence[Any], devices: Sequence[Any]
) -> tuple[Mesh, list[list[MeshAxes | None]]]:
    """The caller's mesh would not do: it may be unknown, and XLA divides its axes at a reshape."""
    numbers = [_shard_numbers(array, devices) for array in arrays]
    readings = {
        shape: [[_mesh_axes(x, shape) for x in array] for array in numbers]
        for shape in _prime_shapes(len(devices))
    }
    shape = min(readings, key=lambda shape: [*itertools.chain(*readings[shape])].count(None))
    return Mesh(np.reshape(devices, shape), tuple(map(str, range(len(shape))))), readings[shape]


def _sharding_rule(
    stored: Sequence[StoredLabels], operands: Sequence[Any], results: Sequence[Any]
) -> SdyShardingRule:
    """Where one array has an element for each block of another, the blocks are what is divided."""
    units, within = (f"unit{i}" for i in itertools.count()), {}
    shapes = (aval.shape for aval in (*operands, *results))
    arrays = [list(zip(*x, strict=True)) for x in zip(stored, shapes, strict=True)]

    def factor(label: int | None, size: int) -> str | CompoundFactor:
        if label is None:
            return next(units)
        blocks = min(n for x, n in itertools.chain(*arrays) if x == label)
        if size == blocks:
            return f"axis{label}"
        within[name := f"within{label}of{size}"] = size // blocks
        return CompoundFactor(f"axis{label}", name)

    mappings = tuple(ArrayMapping(*itertools.starmap(factor, axes)) for axes in arrays)
    return SdyShardingRule(mappings[: len(operands)], mappings[len(operands) :], **within)


def lower(lowering: Lowering[Any], sources: Sequence[Any], sharded: Sharded) -> Any:
    _require_devices(ctx := lowering.ctx)
    devices = _devices(ctx)

    def run(layout: Any, *shards: jax.Array) -> Any:
        # XLA calls back under the caller's mesh, which is explicit if `auto_axes` led here.
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return sharded.run(layout, *shards)

    def partition(_: Mesh, operands: Sequence[Any], result: Any) -> tuple[Any, ...]:
        mesh, readings = _recover_mesh([*operands, *jax.tree.leaves(result)], devices)
        spreads = [
            {label: axes for label, axes in zip(*x, strict=True) if axes and label is not None}
            for x in zip(sharded.stored, readings, strict=True)
        ]
        layout = sharded.layout(mesh.shape, spreads)
        shardings = tuple(NamedSharding(mesh, spec) for spec in sharded.specs(layout))
        given = jax.tree.unflatten(jax.tree.structure(result), shardings[len(operands) :])
        return mesh, functools.partial(run, layout), given, shardings[: len(operands)]

    avals = [
        jax.core.ShapedArray(shape_of(source), aval.dtype)
        for source, aval in zip(sources, sharded.avals, strict=False)
    ]
    call = custom_partitioning(lambda *arrays: sharded.run(sharded.undivided(), *arrays))
    sharding_rule = _sharding_rule(sharded.stored, avals, ctx.avals_out)
    call.def_partition(partition, decode_shardings=False, sharding_rule=sharding_rule)
    module = ctx.module_context.replace(axis_context=mlir.ShardingContext(len(devices), devices))
    rule = mlir.lower_fun(call, multiple_results=len(ctx.avals_out) > 1)
    results = rule(ctx.replace(module_context=module, avals_in=avals), *sources)
    # Without it, JAX's cache key has only a callback's address, which can be reused.
    digest = fingerprint(sharded.how, sharded.stored, lowering.device)
    named = mlir.ir.DictAttr.get({"nuvec_fingerprint": mlir.ir.StringAttr.get(digest)})
    results[0].owner.attributes["mhlo.frontend_attributes"] = named
    # Each device's call is lowered later, where its readers are out of sight.
    return (
        [stablehlo.optimization_barrier([x]) for x in results]
        if any(needs_barriers(1))
        else results
    )


def plan(lowering: Lowering[Any], sharded: type[Sharded]) -> Call:
    """For work that never meets an explicit axis. `explain` gets the plan for the whole shape."""
    require_support(lowering.ctx)
    if is_recording():
        return lowering.plan()
    _require_devices(lowering.ctx)
    return Call(None, lambda: lower(lowering, lowering.operands, sharded(lowering)))
