"""A layer whose products run in FP8. Each has its own derivative rule, and JAX does the rest."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nuvec.epilogue.evaluation import vary_like
from jax_nuvec.gemm.problem import SCALE_BLOCK, Rest
from jax_nuvec.ops.experts.layer import Layer, Operands, forward
from jax_nuvec.ops.experts.routing import Routing, route
from jax_nuvec.ops.fp8.ragged import Fp8Fused, in_whole_blocks
from jax_nuvec.ops.fp8.recipes import Recipe
from jax_nuvec.ops.ragged.fused import Fused
from jax_nuvec.ops.ragged.groups import Grouping, taken
from jax_nuvec.ops.ragged.reference import Form, RaggedProduct


class _PaddedRouting(Routing):
    """Each expert's rows are whole blocks. Padding has no token and no choice."""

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


def _padded(routing: Routing) -> Routing:
    sizes, rows = in_whole_blocks(routing.sizes, routing.choices.shape[0])
    (places,) = vary_like([jnp.arange(rows.shape[0], dtype=np.int32)], rows)
    moved = routing.choices.at[rows].set(places, mode="drop", wrap_negative_indices=False)
    tokens, choices = (taken(x, rows, -1) for x in (routing.tokens, routing.choices))
    return _PaddedRouting(sizes, tokens, taken(moved, routing.rows, -1), choices)


@dataclass(frozen=True, eq=False)
class Fp8Layer(Layer):
    recipe: Recipe

    def product(self, bare: RaggedProduct, **fields: Any) -> Fused:
        # A closed-over array's gradient sums over every row, so none may be left unwritten.
        fields["rest"] = Rest.ZERO
        return Fp8Fused.like(bare, recipe=self.recipe, is_padded=True, **fields)

    def combined(
        self, routing: Routing, activated: jax.Array, share: jax.Array, given: Operands
    ) -> jax.Array:
        if given.b_down is not None:
            return super().combined(routing, activated, share, given)
        bare = RaggedProduct(Form.NN, self.precision, activated.dtype, self.options)
        product = Fp8Fused.like(bare, recipe=self.recipe, is_padded=True, rest=Rest.SKIPPED)
        # Unlike `gathering`, it gives padding no token, and so no cotangent.
        grouping = Grouping(routing.sizes, routing.tokens, routing.rows)
        return product.combined(activated, given.w_down, grouping)

    def __call__(self, given: Operands, indices: jax.Array) -> jax.Array:
        return forward(self, _padded(route(indices, given.w_up.shape[0])), given)[0]
