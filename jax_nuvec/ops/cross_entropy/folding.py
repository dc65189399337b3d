"""A chunk's work without the pass that rescales its exponentials, for bf16.

bf16 has f32's range, so ordinary logits need no maximum subtracted. A token's exponentials then
differ from its gradient by one factor, which is folded into the epilogue of x's gradient and into
the x that w's gradient reads. Only the tokens with unusual values are rescaled.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_nuvec.ops.base.records import is_recording
from jax_nuvec.ops.cross_entropy import label_terms
from jax_nuvec.ops.cross_entropy.chunks import Rescaling, Spans
from jax_nuvec.ops.cross_entropy.kernel_steps import KernelSteps
from jax_nuvec.ops.cross_entropy.problems import Head
from jax_nuvec.ops.cross_entropy.reference import Loss

# A span is ordinary if its largest logit is from -16 to 40.
_MIDDLE, _REACH = 12.0, 28.0
# Folded values stay this far inside f32's range, so that their sums and neighbours do too.
_LARGEST = 2.0**90


def may_fold(loss: Loss, dtype: str, *, has_several_chunks: bool) -> bool:
    """The labels' terms of w's gradient are corrected in the total, which one chunk lacks."""
    has_of_x, has_of_w = loss.has_gradients
    is_worth_it = has_several_chunks if has_of_w else has_of_x
    return dtype == "bf16" and is_worth_it and not loss.options.batch_invariant


def _is_ordinary(maxima: jax.Array) -> jax.Array:
    return abs(maxima - _MIDDLE) <= _REACH


def _has_room(x: jax.Array) -> jax.Array:
    return (abs(x) >= 1 / _LARGEST) & (abs(x) <= _LARGEST)


@dataclass(frozen=True)
class FoldingHead(Head):
    @property
    def reference(self) -> str:
        is_ordinary = f"fabsf(r0 - {_MIDDLE}f) <= {_REACH}f"
        return f"select({is_ordinary}, 0.f, {super().reference})"

    @property
    def has_transposed_total(self) -> bool:
        """So that a label's terms are one row."""
        return True


class _Folded(NamedTuple):
    """The logits' gradient is `values` times each token's factor, but for rounding at the label."""

    values: jax.Array
    labels: jax.Array
    factors: jax.Array
    factors_for_x: jax.Array
    at_label: jax.Array
    """The gradient there."""
    stored: jax.Array
    """The value there."""


@dataclass(frozen=True, kw_only=True)
class FoldingSteps(KernelSteps):
    note_on_exponentials = "keeps their exponentials, which the other products read as they are"

    def references(self, maxima: jax.Array) -> jax.Array:
        return jnp.where(_is_ordinary(maxima), 0, maxima)

    def exponentials(
        self, x: jax.Array, w: jax.Array, labels: jax.Array, softcap: jax.Array
    ) -> tuple[Any, Spans]:
        values, spans = super().exponentials(x, w, labels, softcap)
        return (values, abs(x).max(1).astype(softcap.dtype)), spans

    def rescaled(self, exponentials: Any, maxima: jax.Array, how: Rescaling) -> Any:
        values, size_of_x = exponentials
        factors = how.factor * jnp.exp(-how.largest)
        folds = _is_ordinary(maxima).all(0) & _has_room(factors) & _has_room(factors * size_of_x)
        folds &= _has_room(how.at_label / factors)
        factors = jnp.where(folds, factors, 1)
        stored = lax.reduce_precision(how.at_label / factors, 8, 7)
        values = self.rescale(values, maxima, how._replace(at_label=stored), skips=folds)
        # In x's gradient the label's term is the largest, so the others take its rounding error.
        for_x = jnp.where(folds, how.at_label / stored, 1)
        return _Folded(values, how.labels, factors, for_x, how.at_label, stored)

    def gradient_of_x(self, gradient: Any, w: jax.Array, scale: jax.Array) -> jax.Array:
        return self.product_for_x(gradient.values, w, gradient.factors_for_x, scale)

    def gradient_of_w(
        self, gradient: Any, x: jax.Array, scale: jax.Array, total: Any, *, is_last: bool
    ) -> jax.Array:
        scaled = (x.astype(scale.dtype) * gradient.factors[:, None]).astype(x.dtype)
        add = functools.partial(super().gradient_of_w, gradient.values, scaled, scale)

        def corrected(total: jax.Array) -> jax.Array:
            if is_recording():
                return total
            order = lax.sort_key_val(gradient.labels, jnp.arange(len(x), dtype="int32"))
            terms = gradient.factors, gradient.at_label, gradient.stored
            return self.in_place(
                lambda *buffers: label_terms.run_correction(self.device, buffers),
                *(total, x, *order, *terms, scale),
            )

        if is_last:
            return add(corrected(total), is_last=True)
        return corrected(add(total, is_last=False))
