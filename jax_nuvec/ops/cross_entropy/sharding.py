"""What each device does with its shards of a loss. Tokens and classes are divided, features not."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jax_nuvec.ops.base.contraction import Contraction
from jax_nuvec.ops.base.lowering import Lowering
from jax_nuvec.ops.cross_entropy.reference import Loss, Operands
from jax_nuvec.ops.sharding.layouts import Layout, MeshAxes, MeshShape, Placed, Spread
from jax_nuvec.ops.sharding.shards import Sharded, spec_of, summed_over_devices, without_padding

OnDevice = Callable[[Operands[jax.Array], MeshAxes, Sequence[str], int], list[jax.Array]]
"""Takes the shards, the mesh axes that divide the classes, notes, and the number of shards."""


def _unused(axes: MeshAxes, work: Spread) -> MeshAxes:
    used = set(itertools.chain(*work.values()))
    return tuple(itertools.takewhile(lambda axis: axis not in used, axes))


class ShardedLoss(Sharded):
    """Its layout is that of the product that gives w's gradient."""

    how: Loss

    def __init__(
        self, lowering: Lowering[Loss], on_device: OnDevice, *, is_transposed: bool
    ) -> None:
        super().__init__(lowering)
        self.on_device, (x, w) = on_device, self.avals[:2]
        of_x = tuple(range(x.ndim))
        tokens, self.feature_label, self.class_label = of_x[:-1], of_x[-1], x.ndim
        of_w = self.feature_label, self.class_label
        self.contraction = Contraction(of_x, (*tokens, self.class_label), of_w)
        self.sizes = dict(enumerate((*x.shape, w.shape[1])))
        results = tokens, *itertools.compress((of_x, of_w), self.how.has_gradients)
        self.labels = [*Operands(of_x, of_w, tokens, tokens, (None,)), *results]
        self.stored = [of_x, of_w[::-1] if is_transposed else of_w, *self.labels[2:]]

    def layout(self, mesh_shape: MeshShape, spreads: Sequence[Spread]) -> Layout:
        given = Operands(*spreads[: len(Operands._fields)])
        work: dict[int, MeshAxes] = {self.feature_label: ()}
        for label in self.contraction.summed:
            work[label] = _unused(given.x.get(label) or given.labels.get(label, ()), work)
        axes = _unused(given.w.get(self.class_label, ()), work)
        # A padded shard would hold classes that do not exist.
        while self.sizes[self.class_label] % math.prod(mesh_shape[axis] for axis in axes):
            axes = axes[:-1]
        work[self.class_label] = axes
        arrays = [
            Placed({label: spread.get(label, ()) for label in labels}, 0)
            for spread, labels in zip((given.x, work, given.w), self.contraction, strict=True)
        ]
        return Layout(self.contraction, self.sizes, mesh_shape, arrays, work)

    def specs(self, layout: Layout) -> list[jax.P]:
        specs = [spec_of(stored, layout.work) for stored in self.stored]
        if self.how.has_gradients[1]:
            specs[-1] = spec_of(self.stored[-1], layout.spreads[-1])
        return specs

    def _notes(self, layout: Layout) -> list[str]:
        x, _, w = (array.spread for array in layout.arrays)
        gathered = {
            name: [str(axis) for i in spread for axis in spread[i] if axis not in layout.work[i]]
            for name, spread in (("x", x), ("w", w))
        }
        notes = [f"XLA gathers {x} over {' and '.join(y)}" for x, y in gathered.items() if y]
        return ["one device's shard", *notes] if layout.mesh_shape else []

    def run(self, layout: Layout, *shards: jax.Array) -> Any:
        operands, class_axes = Operands(*shards), layout.work[self.class_label]
        labels = without_padding(operands.labels + 1, self.contraction.summed, layout) - 1
        count = math.prod(map(layout.parts, layout.work.values()))
        operands = operands._replace(labels=labels)
        results = self.on_device(operands, class_axes, self._notes(layout), count)
        if self.how.has_gradients[0]:
            results[1] = lax.psum(results[1], class_axes)
        if self.how.has_gradients[1]:
            results[-1] = summed_over_devices(results[-1], layout)
        return results if len(results) > 1 else results[0]
