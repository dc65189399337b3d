"""A chunk's work in lax, with all classes in one span."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_nuvec.epilogue.evaluation import widened
from jax_nuvec.ops.base.precision import precision_for_lax
from jax_nuvec.ops.cross_entropy.chunks import Rescaling, Spans, Steps, headroom


def _is_label(x: jax.Array, labels: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(labels.dtype, x.shape, 1) == labels[:, None]


def rescaled(exponentials: jax.Array, maxima: jax.Array, how: Rescaling) -> jax.Array:
    """`maxima` broadcast to the exponentials."""
    largest, factor, _, at_label = (x[:, None] for x in how)
    scaled = exponentials.astype(factor.dtype) * (factor * jnp.exp(maxima - largest))
    return jnp.where(_is_label(scaled, how.labels), at_label, jnp.where(factor == 0, 0, scaled))


@dataclass(frozen=True)
class LaxSteps(Steps):
    def _dot(self, a: jax.Array, b: jax.Array, a_axis: int, b_axis: int) -> jax.Array:
        precision = precision_for_lax(self.loss.precision, b.dtype)
        numbers = ((a_axis,), (b_axis,)), ((), ())
        return lax.dot_general(a, b, numbers, precision, widened(b.dtype))

    def exponentials(
        self, x: jax.Array, w: jax.Array, labels: jax.Array, softcap: jax.Array
    ) -> tuple[Any, Spans]:
        logits, slope = self._dot(x, w, 1, int(self.is_transposed)), jnp.ones_like(softcap)
        if self.loss.has_softcap:
            logits = softcap * jnp.tanh(logits / softcap)
            slope = 1 - jnp.square(logits / softcap)
        # XLA could recompute a logit with other roundings, and so pass its own maximum.
        logits = lax.optimization_barrier(logits)
        maxima, is_label = logits.max(1), _is_label(logits, labels)
        values = jnp.exp(logits - jnp.maximum(maxima, jnp.finfo(maxima.dtype).min)[:, None])
        sums = jnp.where(is_label, 0, values).sum(1), jnp.where(is_label, logits, 0).sum(1)
        return values * slope * headroom(x.dtype), Spans(*(x[None] for x in (maxima, *sums)))

    def rescaled(self, exponentials: Any, maxima: jax.Array, how: Rescaling) -> jax.Array:
        return rescaled(exponentials, maxima.T, how)

    def gradient_of_x(self, gradient: jax.Array, w: jax.Array, scale: jax.Array) -> jax.Array:
        product = self._dot(gradient.astype(w.dtype), w, 1, int(not self.is_transposed))
        return (scale * product).astype(self.loss.gradient_dtype)

    def gradient_of_w(
        self, gradient: jax.Array, x: jax.Array, scale: jax.Array, total: Any, *, is_last: bool
    ) -> jax.Array:
        rounded = gradient.astype(x.dtype)
        a, b = (rounded, x) if self.is_transposed else (x, rounded)
        product = scale * self._dot(a, b, 0, 0)
        total = product if total is None else total + product
        return total.astype(self.loss.gradient_dtype) if is_last else total
