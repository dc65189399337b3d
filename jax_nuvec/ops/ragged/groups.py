"""Which rows belong to which group, and values that each group has one of."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.epilogue.evaluation import vary_like
from jax_nuvec.ops.base.precision import resolve_precision
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.gather_sum.primitive import gather_sum
from jax_nuvec.ops.ragged.primitive import multiply
from jax_nuvec.ops.ragged.reference import Form, RaggedProduct, group_ends

# Rows of this many 16-bit values are aligned for every kernel.
ALIGNED_WIDTH = 8
EXPANDS = "a per-group operand is expanded to all the rows"


class Grouping(NamedTuple):
    """The last operands of a compound product."""

    sizes: jax.Array
    tokens: jax.Array | None = None
    """If the rows are gathered: for each, as a column, its row of `a`, or -1 past the groups."""
    rows: jax.Array | None = None
    """For each row of `a`, the places that it is gathered to. They serve its derivative."""

    @property
    def operands(self) -> list[jax.Array]:
        return [x for x in self if x is not None]

    def gathered(self, a: jax.Array, options: Options) -> jax.Array:
        if self.tokens is None or self.rows is None:
            return a
        return gather_sum(a, self.tokens, self.rows, options)

    def combined(self, values: jax.Array, options: Options) -> jax.Array:
        """The transpose of `gathered`: each token's sum of its rows."""
        if self.tokens is None or self.rows is None:
            return values
        return gather_sum(values, self.rows, self.tokens, options)

    def in_groups(self, length: int) -> jax.Array:
        """As a column, whether each row is in one."""
        total = group_ends(self.sizes, length).max(initial=0)
        return lax.broadcasted_iota(total.dtype, (length, 1), 0) < total


def shielded(x: jax.Array, in_groups: jax.Array) -> jax.Array:
    """An epilogue's argument, with a constant copy of its first row in the rows past the groups.

    Their cotangents are zero, but zero times a derivative that is not finite would be NaN, and a
    shared operand's gradient sums over all the rows. If no row is in a group, all are constant.
    """
    if in_groups.shape[0] == 0:
        return x
    return jnp.where(in_groups[: x.shape[0]], x, lax.stop_gradient(x[:1]))


class PerGroup(NamedTuple):
    """An epilogue's operand with a row for each group."""

    values: jax.Array


def taken(values: jax.Array, indices: jax.Array, otherwise: int) -> jax.Array:
    """Along the first axis, where an index of -1 gives `otherwise`."""
    return values.at[indices].get(mode="fill", fill_value=otherwise, wrap_negative_indices=False)


def search(ordered: jax.Array, values: jax.Array, side: str) -> jax.Array:
    """`jnp.searchsorted`, which takes no symbolic length, nor manual axes beside automatic ones."""
    mesh = jax.sharding.get_abstract_mesh()
    if not (jax.export.is_symbolic_dim(ordered.shape[0]) or (mesh.manual_axes and mesh.auto_axes)):
        return jnp.searchsorted(ordered, values, side, method="scan_unrolled")
    precedes = jnp.less if side == "left" else jnp.less_equal
    each = lax.expand_dims(ordered, range(values.ndim))
    return precedes(each, values[..., None]).sum(-1, dtype=np.int32)


def expanded(
    values: jax.Array, sizes: jax.Array, length: int, options: Options, dtype: Any = None
) -> jax.Array:
    """Each row's own of its group's `values`, and zero past the groups.

    For floats it is a product, since a gather's transpose would add in no fixed order.
    """
    if jnp.iscomplexobj(values):
        return lax.complex(
            *(expanded(x, sizes, length, options) for x in (values.real, values.imag))
        )
    if not jnp.issubdtype(values.dtype, jnp.floating):
        (rows,) = vary_like([lax.iota(sizes.dtype, length)], sizes)
        groups = search(group_ends(sizes, length), rows, "right")
        return jnp.pad(values, ((0, 1), (0, 0)))[groups]
    if values.dtype.itemsize < 2:  # No kernel multiplies it, and f32 holds it exactly.
        return expanded(values.astype(np.float32), sizes, length, options).astype(values.dtype)
    dtype = np.dtype(dtype or values.dtype)
    ones = jnp.pad(jnp.ones((length, 1), dtype), ((0, 0), (0, ALIGNED_WIDTH - 1)))
    padded = jnp.pad(values[:, None], ((0, 0), (0, ALIGNED_WIDTH - 1), (0, 0)))
    precision = resolve_precision("highest" if dtype.itemsize > 2 else "default")
    return multiply(RaggedProduct(Form.NN, precision, dtype, options), ones, padded, sizes)
