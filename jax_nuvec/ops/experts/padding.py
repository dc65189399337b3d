"""A routing in which each expert's rows are whole blocks, as FP8 weight gradients need them."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_nuvec.epilogue.evaluation import vary_like
from jax_nuvec.gemm.matrix import SCALE_BLOCK
from jax_nuvec.ops.experts.routing import Routing
from jax_nuvec.ops.fp8.ragged import in_whole_blocks
from jax_nuvec.ops.ragged.groups import Grouping, taken


class PaddedRouting(Routing):
    """Padding has no token and no choice."""

    @property
    def gathering(self) -> Grouping:
        """Padding repeats its block's first row: at zero an activation's slope may not be finite.

        Its share is zero, so it adds nothing, and it changes no scale.
        """
        blocks = self.tokens.reshape(-1, SCALE_BLOCK)
        tokens = jnp.where(blocks < 0, blocks[:, :1], blocks)
        return Grouping(self.sizes, tokens.reshape(self.tokens.shape), self.rows)

    def by_rows(self, of_choices: jax.Array) -> jax.Array:
        return taken(of_choices.ravel(), self.choices, 0)[:, None]


def padded(routing: Routing) -> Routing:
    sizes, rows = in_whole_blocks(routing.sizes, routing.choices.shape[0])
    (places,) = vary_like([jnp.arange(rows.shape[0], dtype=np.int32)], rows)
    moved = routing.choices.at[rows].set(places, mode="drop", wrap_negative_indices=False)
    tokens, choices = (taken(x, rows, -1) for x in (routing.tokens, routing.choices))
    return PaddedRouting(sizes, tokens, taken(moved, routing.rows, -1), choices)
