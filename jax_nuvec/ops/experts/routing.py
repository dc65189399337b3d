"""Sorts the router's choices by expert, on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.epilogue.evaluation import vary_like
from jax_nuvec.ops.ragged.groups import Grouping, search


class Routing(NamedTuple):
    """Each choice has a row. An expert's rows are neighbours, in the order of their tokens."""

    sizes: jax.Array
    """How many rows each expert has."""
    tokens: jax.Array
    """Each row's token, as a column, or -1 past the last expert's rows."""
    rows: jax.Array
    """Each choice's row, as tokens × choices, or -1 if it names no expert."""
    choices: jax.Array
    """Each row's choice, as an index into the flattened tokens × choices."""

    @property
    def gathering(self) -> Grouping:
        return Grouping(self.sizes, self.tokens, self.rows)

    def by_rows(self, of_choices: jax.Array) -> jax.Array:
        """As a column, with zero for a choice that names no expert."""
        counted = jnp.where(self.rows >= 0, of_choices, 0).ravel()
        return counted.at[self.choices].get(unique_indices=True, mode="promise_in_bounds")[:, None]

    def by_choices(self, of_rows: jax.Array) -> jax.Array:
        return of_rows.at[self.rows].get(
            mode="fill", fill_value=0, wrap_negative_indices=False, unique_indices=True
        )


def route(indices: jax.Array, experts: int) -> Routing:
    """`indices` is tokens × choices, with -1 for those that name no expert. They go last."""
    keys = jnp.where(indices < 0, experts, indices).ravel()
    keys, places, bounds = vary_like(
        [keys, *(lax.iota(np.int32, n) for n in (keys.size, experts + 1))]
    )
    keys, choices = lax.sort_key_val(keys, places)
    sizes = jnp.diff(search(keys, bounds, "left")).astype(np.int32)
    tokens = jnp.where(keys < experts, choices // indices.shape[1], -1)
    rows = places.at[choices].set(places, unique_indices=True, mode="promise_in_bounds")
    rows = jnp.where(indices < 0, -1, rows.reshape(indices.shape))
    return Routing(sizes, tokens[:, None], rows, choices)
