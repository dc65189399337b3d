"""What each device does with its shards of a ragged product."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_nuvec.ops.base.contraction import Contraction
from jax_nuvec.ops.base.lowering import Lowering
from jax_nuvec.ops.ragged.reference import (
    GROUPS,
    INNER,
    OUTER,
    ROWS,
    Form,
    RaggedProduct,
    group_ends,
)
from jax_nuvec.ops.sharding.layouts import Layout, MeshAxes, MeshShape
from jax_nuvec.ops.sharding.shards import Sharded, summed_over_devices

_NARROW, _WEIGHTS, _WIDE = (ROWS, INNER), (GROUPS, INNER, OUTER), (ROWS, OUTER)
# Of a, b and the result.
_LABELS = {
    Form.NN: (_NARROW, _WEIGHTS, _WIDE),
    Form.NT: (_WIDE, _WEIGHTS, _NARROW),
    Form.TN: (_NARROW, _WIDE, _WEIGHTS),
}


def _rolled(x: jax.Array, shifts: jax.Array) -> jax.Array:
    """Along the rows, by a shift for each leading index."""
    return jnp.vectorize(lambda y, n: jnp.roll(y, n, 0), signature="(m,k),()->(m,k)")(x, shifts)


class ShardedRaggedProduct(Sharded):
    """Divided as the dense product is in which each group masks the rows of the others."""

    followers = 1  # Every device needs all the group sizes.

    def __init__(self, lowering: Lowering[RaggedProduct]) -> None:
        super().__init__(lowering)
        leading = tuple(range(GROUPS + 1, GROUPS + self.avals[2].ndim))
        a, b, result = (leading + labels for labels in _LABELS[self.how.form])
        axes = [
            list(zip(labels, aval.shape, strict=True))
            for labels, aval in zip((a, b, (*leading, None), result), self.avals, strict=True)
        ]
        self.contraction = Contraction((GROUPS, *a), b, result)
        self.sizes = {x: size for x, size in axes[0] + axes[1] + axes[3] if x is not None}
        self.stored = [tuple(label if size > 1 else None for label, size in x) for x in axes]

    def usable_axes(self, label: int, axes: MeshAxes, mesh_shape: MeshShape) -> MeshAxes:
        is_even = self.sizes[label] % math.prod(mesh_shape[x] for x in axes) == 0
        return super().usable_axes(label, axes if is_even else (), mesh_shape)

    def _own_bounds(self, layout: Layout, sizes: jax.Array) -> jax.Array:
        """Where this device's groups start among its rows, and where the last one ends."""
        local = layout.local_sizes(layout.work)
        first_group, first_row = (
            lax.axis_index(layout.work[label]) * local[label] if layout.work[label] else 0
            for label in (GROUPS, ROWS)
        )
        bounds = jnp.insert(group_ends(sizes, self.sizes[ROWS]), 0, 0, -1)
        bounds = lax.dynamic_slice_in_dim(bounds, first_group, local[GROUPS] + 1, -1)
        return jnp.clip(bounds - first_row, 0, local[ROWS])

    def run(self, layout: Layout, *shards: jax.Array) -> jax.Array:
        (a, b, sizes), has_rows = shards, self.how.form is not Form.TN
        bounds = self._own_bounds(layout, sizes)
        # A kernel's first group starts at its first row.
        if is_shifted := bool(layout.work[GROUPS]):
            a, b = _rolled(a, -bounds[..., 0]), b if has_rows else _rolled(b, -bounds[..., 0])
        total = self.bind(a, b, jnp.diff(bounds), product=self.how)
        if is_shifted and has_rows:
            total = _rolled(total, bounds[..., 0])
        return summed_over_devices(total, layout)
