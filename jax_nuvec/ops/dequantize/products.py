"""Has a product on a mesh take a quantised weight's stored arrays in place of its values.

Each device dequantises its shard just before its own product, which so finds the codes again.
"""

from collections.abc import Sequence
from typing import Any, Self, TypeVar

import jax

from jax_nuvec.gemm.packing import BLOCK_DEPTH
from jax_nuvec.jaxprs.views import View, see_through, shape_of
from jax_nuvec.ops.base.packed import Stored, stored_behind
from jax_nuvec.ops.dequantize.primitive import dequantize_p
from jax_nuvec.ops.dequantize.reference import Dequantization
from jax_nuvec.ops.dequantize.sharding import labels_of_codes, notes_on_padding, pieces_of
from jax_nuvec.ops.sharding.layouts import MeshShape, Spread
from jax_nuvec.ops.sharding.shards import Sharded, spec_of, stored_labels, viewed

Item = TypeVar("Item")


class ShardedCodes(Sharded):
    """Its operands are those of `product`, with the codes, scales and zero points for b."""

    def __init__(
        self, product: Sharded, sources: Sequence[Any], view: View, weight: Stored
    ) -> None:
        self.product, self._rank = product, len(view.strides)
        *_, n, k = shape = shape_of(view.source)
        codes, scales, *_ = map(shape_of, weight.values)
        padding = codes[-2] * BLOCK_DEPTH - k, scales[-1] - n
        dtype, options = product.avals[1].dtype, product.how.options
        self._dequantization = Dequantization(weight.packing, padding, dtype, options)
        self.how = product.how, self._dequantization
        # For each axis of [..., N, K], the axis of b that it is.
        self._axes = stored_labels(view, tuple(range(self._rank)))
        labels = tuple(None if x is None else product.stored[1][x] for x in self._axes)
        pieces = pieces_of(shape, padding)
        product.pieces = {x: y for x, y in zip(labels, pieces, strict=True) if x is not None}
        self._count, self._label_of_k = len(weight.values), labels[-1]
        self.sources = self._for_b(sources, weight.values)
        self.stored = self._for_b(product.stored, [labels_of_codes(labels, pieces)] * self._count)
        types = [(shape_of(x), f"uint{x.type.element_type.width}") for x in weight.values]
        self.avals = tuple(self._for_b(product.avals, [jax.core.ShapedArray(*x) for x in types]))

    @classmethod
    def of(cls, product: Sharded, sources: Sequence[Any]) -> Self | None:
        """If b is a quantised weight. It keeps `product` from layouts that would cut a block."""
        view = see_through(sources[1])
        axes = zip(shape_of(sources[1]), view.strides, strict=True)
        is_repeated = any(size > 1 and not stride for size, stride in axes)
        weight = None if is_repeated else stored_behind(view.source)
        return cls(product, sources, view, weight) if weight else None

    @staticmethod
    def _for_b(items: Sequence[Item], stored: Sequence[Item]) -> list[Item]:
        return [items[0], *stored, *items[2:]]

    def layout(self, mesh_shape: MeshShape, spreads: Sequence[Spread]) -> Any:
        return self.product.layout(mesh_shape, [*spreads[:2], *spreads[1 + self._count :]])

    def specs(self, layout: Any) -> list[jax.P]:
        of_codes = spec_of(self.stored[1], layout.work)
        return self._for_b(self.product.specs(layout), [of_codes] * self._count)

    def run(self, layout: Any, *shards: jax.Array) -> Any:
        stored, rest = shards[1 : 1 + self._count], shards[1 + self._count :]
        values = dequantize_p.bind(*stored, how=self._dequantization)
        sizes = dict(zip(self._axes, values.shape, strict=True))
        b = viewed(values, self._axes, {axis: sizes.get(axis, 1) for axis in range(self._rank)})
        return self.product.run(layout, shards[0], b, *rest)

    def notes(self, mesh_shape: MeshShape, spreads: Sequence[Spread] | None) -> list[str]:
        """For `explain`. `spreads` say where the product's arrays lie, if that is known."""
        padding, label = self._dequantization.padding, self._label_of_k
        notes = notes_on_padding(padding)
        if padding[0] or label is None:
            return notes
        given = (x.get(label, ()) for x in spreads or ())
        if spreads is None or any(
            self.product.usable_axes(label, x, mesh_shape) != x for x in given
        ):
            notes.append(f"the weight's K is divided only into whole blocks of {BLOCK_DEPTH}")
        return notes
