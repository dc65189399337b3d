"""What each device does with its shards of an operation."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.jaxprs.views import View, dense_strides, shape_of
from jax_nuvec.ops.base.contraction import Contraction, Labels, positions
from jax_nuvec.ops.base.lowering import Lowering
from jax_nuvec.ops.sharding.layouts import (
    Layout,
    MeshAxes,
    MeshShape,
    Placed,
    Spread,
    choose_layout,
)

StoredLabels = tuple[int | None, ...]
"""Of the array behind a view. An axis of size 1 has none."""


class Sharded:
    """Work that is divided as a contraction is. Arrays count through the operands and results."""

    contraction: Contraction
    sizes: Mapping[int, int]
    stored: Sequence[StoredLabels]
    followers: ClassVar[int] = 0
    """How many operands after a and b, such as scales, have no say in the layout."""
    pieces: Mapping[int, int] = {}
    """The labels that are divided only evenly, each with the most parts that it can have."""

    def __init__(self, lowering: Lowering[Any]) -> None:
        # It outlives the lowering, since XLA calls back as it compiles.
        self.how, self.avals, self.bind = lowering.how, lowering.avals, lowering.ctx.primitive.bind

    @property
    def partial_dtype(self) -> np.dtype:
        """What partial sums travel in."""
        return self.avals[-1].dtype

    def usable_axes(self, label: int, axes: MeshAxes, mesh_shape: MeshShape) -> MeshAxes:
        """Those of the mesh axes along which the kernel can take a part of this label."""
        while self.pieces.get(label, 0) % math.prod(mesh_shape[axis] for axis in axes):
            axes = axes[:-1]
        return axes

    def layout(self, mesh_shape: MeshShape, spreads: Sequence[Spread]) -> Any:
        """`spreads` say where the operands are, and where the result is wanted."""
        arrays = []
        for spread, stored, aval in zip(spreads, self.stored, self.avals, strict=True):
            labels = (label for label in stored if label is not None)
            usable = {x: self.usable_axes(x, spread.get(x, ()), mesh_shape) for x in labels}
            arrays.append(Placed(usable, aval.dtype.itemsize))
        return choose_layout(
            self.contraction,
            self.sizes,
            mesh_shape,
            arrays[:2] + arrays[2 + self.followers :],
            sum_bytes=self.partial_dtype.itemsize,
            batch_invariant=self.how.options.batch_invariant,
        )

    def undivided(self) -> Any:
        """The layout in which one device has every array whole."""
        return self.layout({}, [{}] * len(self.stored))

    def specs(self, layout: Any) -> list[jax.P]:
        spreads = [layout.work] * (2 + self.followers) + layout.spreads[2:]
        return list(map(spec_of, self.stored, spreads))

    def run(self, layout: Any, *shards: jax.Array) -> Any:
        raise NotImplementedError


class ShardedLikeFirst(Sharded):
    """Work that sums over no divided axis. Every array is divided as the first operand is."""

    def layout(self, mesh_shape: MeshShape, spreads: Sequence[Spread]) -> Spread:
        labels = (x for x in self.stored[0] if x is not None)
        return {x: self.usable_axes(x, spreads[0].get(x, ()), mesh_shape) for x in labels}

    def specs(self, layout: Spread) -> list[jax.P]:
        return [spec_of(stored, layout) for stored in self.stored]

    def run(self, layout: Spread, *shards: jax.Array) -> Any:
        return self.bind(*shards, how=self.how)


def spec_of(stored: StoredLabels, spread: Spread) -> jax.P:
    return jax.P(*(None if label is None else spread[label] or None for label in stored))


def summed_over_devices(total: jax.Array, layout: Layout) -> jax.Array:
    scattered = layout.scattered
    for axis, label in enumerate(layout.contraction.result):
        if scattered.get(label):
            total = lax.psum_scatter(total, scattered[label], scatter_dimension=axis, tiled=True)
    done = set(itertools.chain(*scattered.values()))
    return lax.psum(total, tuple(axis for axis in layout.reduced if axis not in done))


def stored_labels(view: View, labels: Labels) -> StoredLabels:
    by_stride = dict(zip(view.strides, labels, strict=True))
    return tuple(by_stride[x] if x else None for x in dense_strides(shape_of(view.source)))


def viewed(x: jax.Array, stored: StoredLabels, sizes: Mapping[int, int]) -> jax.Array:
    """With the axes of `sizes`. The local product's lowering sees through this again."""
    own = tuple(label for label in stored if label is not None)
    order = tuple(label for label in sizes if label in own)
    x = lax.squeeze(x, [axis for axis, label in enumerate(stored) if label is None])
    x = lax.transpose(x, positions(order, own))
    return lax.broadcast_in_dim(x, tuple(sizes.values()), positions(order, tuple(sizes)))


def without_padding(x: jax.Array, labels: Labels, layout: Layout) -> jax.Array:
    """The padding of an uneven shard is undefined, so it is zeroed before it is summed."""
    for label in layout.contraction.summed:
        axis, size, mesh_axes = labels.index(label), layout.sizes[label], layout.work[label]
        if size % layout.parts(mesh_axes):
            # Counted by shards, since an index along the whole axis may not fit int32.
            (whole, rest), index = divmod(size, x.shape[axis]), lax.axis_index(mesh_axes)
            in_last = lax.pad(jnp.ones(rest, bool), False, [(0, x.shape[axis] - rest, 0)])
            is_real = (index < whole) | ((index == whole) & in_last)
            x = jnp.where(lax.broadcast_in_dim(is_real, x.shape, [axis]), x, 0)
    return x


class ShardedViews(Sharded):
    """Takes the arrays behind the views of a, b and the inputs, so that XLA transposes no shard."""

    def __init__(
        self,
        lowering: Lowering[Any],
        contraction: Contraction,
        views: Sequence[View],
        avals: Sequence[Any] = (),
    ) -> None:
        """`avals` are the views' types and the result's, if those are not the equation's."""
        super().__init__(lowering)
        self.contraction, self.avals = contraction, tuple(avals) or self.avals
        self.sizes = contraction.sizes(self.avals[0].shape, self.avals[1].shape)
        labels = contraction.of_operands(len(views))
        self.stored = [*map(stored_labels, views, labels), contraction.result]

    def viewed(self, layout: Layout, shards: Sequence[jax.Array]) -> list[jax.Array]:
        """One device's a, b and inputs."""
        contraction, sizes = self.contraction, layout.local_sizes(layout.work)
        operands = [
            without_padding(viewed(x, stored, {i: sizes[i] for i in labels}), labels, layout)
            for x, stored, labels in zip(shards, self.stored, contraction[:2], strict=False)
        ]
        for x, stored in zip(shards[2:], self.stored[2:], strict=False):
            own = dict(zip(stored, x.shape, strict=True))
            operands.append(viewed(x, stored, {i: own.get(i, 1) for i in contraction.result}))
        return operands

    def notes(self, layout: Layout) -> list[str]:
        """For `explain`."""
        names = "a", "b", *["an input"] * (len(self.stored) - 3), "the result"
        notes, verb = ["one device's shard"], "moves" if layout.has_exchange else "gathers"
        for name, axes in zip(names, layout.travels, strict=True):
            if axes:
                notes.append(f"XLA {verb} {name} over {' and '.join(map(str, axes))}")
        if layout.reduced:
            notes.append(f"XLA sums over {' and '.join(map(str, layout.reduced))}")
        return notes
