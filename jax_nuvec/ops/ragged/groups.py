"""Which rows belong to which group, and values that each group has one of."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.ops.base.precision import resolve_precision
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.gather_sum.primitive import gather_sum
from jax_nuvec.ops.ragged.primitive import multiply
from jax_nuvec.ops.ragged.reference import Form, RaggedProduct, group_ends

# Rows of this many 16-bit values are aligned for every kernel.
ALIGNED_WIDTH = 8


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

    def in_groups(self, length: int) -> jax.Array:
        """As a column, whether each row is in one."""
        total = group_ends(self.sizes, length).max(initial=0)
        return lax.broadcasted_iota(total.dtype, (length, 1), 0) < total


class PerGroup(NamedTuple):
    """An epilogue's operand with a row for each group."""

    values: jax.Array


def expanded(
    values: jax.Array, sizes: jax.Array, length: int, options: Options, dtype: Any = None
) -> jax.Array:
    """Each row's own of its group's `values`, and zero past the groups.

    It is a product, since a gather's transpose would add in no fixed order.
    """
    dtype = np.dtype(dtype or values.dtype)
    ones = jnp.pad(jnp.ones((length, 1), dtype), ((0, 0), (0, ALIGNED_WIDTH - 1)))
    padded = jnp.pad(values[:, None], ((0, 0), (0, ALIGNED_WIDTH - 1), (0, 0)))
    precision = resolve_precision("highest" if dtype.itemsize > 2 else "default")
    return multiply(RaggedProduct(Form.NN, precision, dtype, options), ones, padded, sizes)
