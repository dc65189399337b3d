"""What each device does with its shards of a product."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from jax_nuvec.jaxprs.views import View
from jax_nuvec.ops.base.lowering import Lowering
from jax_nuvec.ops.base.precision import DENSE_PRODUCT_DTYPES, JAX_DTYPES
from jax_nuvec.ops.dot.folding import Array
from jax_nuvec.ops.dot.reference import NO_EPILOGUE, Product
from jax_nuvec.ops.sharding.layouts import Layout
from jax_nuvec.ops.sharding.shards import ShardedViews, summed_over_devices


class ShardedProduct(ShardedViews):
    def __init__(self, lowering: Lowering[Product], views: Sequence[View]) -> None:
        super().__init__(lowering, lowering.how.contraction, views)
        # The sharding, the symmetry and the epilogue's definition hold only for the whole arrays.
        self.how = replace(lowering.how.primal, out_sharding=None, symmetry=None)

    @property
    def partial_dtype(self) -> np.dtype:
        """Partial sums travel as those of `lax` do: in the dtype of the product alone."""
        dtype = self.how.tangent_dtype
        return dtype if dtype in JAX_DTYPES.values() else np.dtype(np.float32)

    def local_product(self, layout: Layout) -> Product:
        if layout.reduced:
            return replace(self.how, outputs=NO_EPILOGUE, dtype=self.partial_dtype)
        return self.how

    def local_operands(self, layout: Layout) -> list[Array]:
        sizes = layout.local_sizes(layout.work)
        all_labels = self.contraction.of_operands(2 if layout.reduced else len(self.stored) - 1)
        operands = []
        for labels, stored, aval in zip(all_labels, self.stored, self.avals, strict=False):
            own = [label for label in stored if label is not None]
            dtype, strides, _ = Array.dense(DENSE_PRODUCT_DTYPES[aval.dtype.name], own, sizes)
            operands.append(Array(dtype, {label: strides.get(label, 0) for label in labels}))
        return operands

    def run(self, layout: Layout, *shards: jax.Array) -> jax.Array:
        (a, b, *inputs), product = self.viewed(layout, shards), self.local_product(layout)
        if not layout.reduced:
            return self.bind(a, b, *inputs, product=product)[0]
        total = summed_over_devices(self.bind(a, b, product=product)[0], layout)
        return self.how.epilogue.apply(total, *inputs).astype(self.how.dtype)

    def notes(self, layout: Layout) -> list[str]:
        notes = super().notes(layout)
        if layout.reduced and self.how.epilogue.primitives:
            notes.append("XLA applies the epilogue after that sum")
        return notes
