"""A loss's parameters and operands, and its definition as a plain expression."""

import functools
from dataclasses import dataclass
from itertools import compress
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.epilogue.evaluation import cotangents_of, vary_like
from jax_nuvec.ops.base.contraction import Contraction
from jax_nuvec.ops.base.precision import Precision
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.dot.primitive import multiply
from jax_nuvec.ops.dot.reference import Product
from jax_nuvec.ops.sharding.automatic_axes import on_whole_sums

T = TypeVar("T")


class Operands(NamedTuple, Generic[T]):
    """A loss's operands by name, or something about each of them."""

    x: T
    w: T
    labels: T
    """In int32. Those of ignored tokens are negative."""
    weights: T
    """Of each token's loss in the sum that the gradients are of. In the loss's dtype."""
    scalars: T
    """`z_loss` and `softcap`."""


@dataclass(frozen=True)
class Loss:
    """Its results are each token's loss, and then the gradients that it asks for."""

    precision: Precision
    options: Options
    has_softcap: bool
    gradient_dtype: np.dtype
    has_gradients: tuple[bool, bool] = False, False
    """Of x, and of w."""

    @property
    def differentiated(self) -> list[int]:
        """The places of those operands."""
        return list(compress(range(2), self.has_gradients))

    def result_types(self, *operands: Any) -> list[Any]:
        gradients = (operands[i].update(dtype=self.gradient_dtype) for i in self.differentiated)
        return [x.update(weak_type=False) for x in (Operands(*operands).weights, *gradients)]

    def __str__(self) -> str:
        traits = compress(("softcap", "dx", "dw"), (self.has_softcap, *self.has_gradients))
        return " ".join([*traits, str(self.precision)])


def without_ignored(x: jax.Array, labels: jax.Array) -> jax.Array:
    """Multiplying their rows by zero would keep a NaN."""
    return jnp.where((labels >= 0)[..., None], x, jnp.zeros_like(x))


@jax.numpy_rank_promotion("allow")
def _losses(loss: Loss, *operands: jax.Array) -> jax.Array:
    x, w, labels, weights, (z_loss, softcap) = vary_like(operands)
    contraction = Contraction.from_dimension_numbers(x.ndim, 2, (([x.ndim - 1], [0]), ([], [])))
    product = Product(contraction, loss.precision, weights.dtype, None, loss.options)
    logits = multiply(product, without_ignored(x, labels), w)
    if loss.has_softcap:
        logits = softcap * jnp.tanh(logits / softcap)
    largest = lax.stop_gradient(logits).max(-1, initial=jnp.finfo(logits.dtype).min)
    shifted = logits - largest[..., None]
    is_label = lax.iota(np.int32, w.shape[1]) == labels[..., None]
    log_sum = jnp.log(jnp.where(labels >= 0, jnp.exp(shifted).sum(-1), 1))
    log_z = log_sum + largest
    losses = log_sum - jnp.where(is_label, shifted, 0).sum(-1) + z_loss * log_z * log_z
    return jnp.where(labels >= 0, losses, 0)


def plain_losses(*operands: jax.Array, loss: Loss) -> jax.Array:
    """It holds the logits, and can be differentiated any number of times."""
    like = jax.typeof(Operands(*operands).weights)
    return on_whole_sums(functools.partial(_losses, loss), like, *operands)


def plain(*operands: jax.Array, loss: Loss) -> list[jax.Array]:
    losses, weights = functools.partial(plain_losses, loss=loss), Operands(*operands).weights
    found = cotangents_of(losses, operands, loss.differentiated, weights)
    return [losses(*operands), *(x.astype(loss.gradient_dtype) for x in found.values())]
