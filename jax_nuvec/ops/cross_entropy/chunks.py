"""The loss and its gradients on one device, a chunk of tokens at a time.

A chunk's first product leaves exponentials against a reference for each span of classes, such as
its largest logit. Once the spans' sums have given the loss, the exponentials are rescaled into the
logits' gradient, which the other two products read.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.gemm.matrix import ceil_div, round_up
from jax_nuvec.ops.cross_entropy.reference import Loss, Operands, without_ignored

# Each chunk reads and writes the f32 total of w's gradient, so fewer chunks are faster. Between
# these bounds, a 16-bit chunk may take half as much memory again as the total.
_FEWEST_TOKENS, _MOST_TOKENS, _TOKENS_PER_FEATURE = 4096, 8192, 3
# With few classes a chunk takes more tokens, so that launches do not dominate.
_USUAL_BYTES = 256 << 20
_TILE_ROWS = 256


def headroom(dtype: np.dtype) -> float:
    """What values of at most 1 are multiplied by before rounding, so that small ones keep bits."""
    return 2.0**15 if dtype == np.float16 else 1.0


class Spans(NamedTuple):
    """Each is spans × tokens."""

    maxima: jax.Array
    others: jax.Array
    """The sums of exp(logit - reference), without the label's."""
    picked: jax.Array
    """The label's logit in its span, and 0 in the others."""


class Rescaling(NamedTuple):
    """For each token, what makes its exponentials the gradient of its logits."""

    largest: jax.Array
    factor: jax.Array
    """Of exp(logit - largest). Where it is 0, so is the gradient, NaN or not."""
    labels: jax.Array
    at_label: jax.Array
    """Takes the place of the label's exponential."""


@dataclass(frozen=True)
class Steps(ABC):
    """Does the large work of a chunk."""

    loss: Loss
    is_transposed: bool
    """Whether w is given as classes × features. Its gradient then is too."""
    repeats: int = 1
    """How many chunks share the call."""

    def prepared(self, w: jax.Array) -> jax.Array:
        """What the other steps are given for w."""
        return w

    def references(self, maxima: jax.Array) -> jax.Array:
        """What is subtracted from each span's logits."""
        return maxima

    def sum_over_spans(self, x: jax.Array) -> jax.Array:
        return x.sum(0)

    @abstractmethod
    def exponentials(
        self, x: jax.Array, w: jax.Array, labels: jax.Array, softcap: jax.Array
    ) -> tuple[Any, Spans]:
        """With `headroom`, times the softcap's slope. Without gradients they may be None."""

    @abstractmethod
    def rescaled(self, exponentials: Any, maxima: jax.Array, how: Rescaling) -> Any:
        """The logits' gradient, as the next two steps take it."""

    @abstractmethod
    def gradient_of_x(self, gradient: Any, w: jax.Array, scale: jax.Array) -> jax.Array: ...

    @abstractmethod
    def gradient_of_w(
        self, gradient: Any, x: jax.Array, scale: jax.Array, total: Any, *, is_last: bool
    ) -> jax.Array:
        """Added to `total`, unless that is None. Only the last is rounded."""


def tokens_per_chunk(tokens: int, features: int, token_bytes: int, limit: int | None) -> int:
    """As equal as whole tiles allow."""
    most = min(_TOKENS_PER_FEATURE * features, _MOST_TOKENS)
    most = max(most, _FEWEST_TOKENS, _USUAL_BYTES // token_bytes)
    most = most if limit is None else min(most, limit // token_bytes)
    if most == 0:
        raise ValueError(
            f"linear_cross_entropy needs {token_bytes:,} bytes for one token, which is over"
            f" max_workspace_bytes={limit:,}. Raise it with options()."
        )
    most -= most % _TILE_ROWS if most > _TILE_ROWS else 0
    return min(round_up(ceil_div(tokens, ceil_div(tokens, most)), _TILE_ROWS), most, tokens)


class _Softmax(NamedTuple):
    """Of each token, over the classes of every device."""

    largest: jax.Array
    others: jax.Array
    picked: jax.Array

    @property
    def at_label(self) -> jax.Array:
        return jnp.exp(self.picked - self.largest)

    @property
    def total(self) -> jax.Array:
        return self.others + self.at_label

    @property
    def log_z(self) -> jax.Array:
        return self.largest + jnp.log(self.total)

    def losses(self, z_loss: jax.Array) -> jax.Array:
        gap = self.largest - self.picked
        entropy = jnp.where(gap == 0, jnp.log1p(self.others), jnp.log(self.total) + gap)
        return entropy + z_loss * self.log_z * self.log_z


def _softmax(steps: Steps, spans: Spans, class_axes: tuple[Hashable, ...]) -> _Softmax:
    largest = spans.maxima.max(0)
    # Inside a shard_map, JAX 0.10 refuses a maximum over no axes.
    largest = lax.pmax(largest, class_axes) if class_axes else largest
    # A reference may lie far below its span's logits, so the whole factor could underflow.
    roots = jnp.exp((steps.references(spans.maxima) - largest[None]) / 2)
    others = steps.sum_over_spans(spans.others * roots * roots)
    return _Softmax(largest, *lax.psum((others, spans.picked.sum(0)), class_axes))


def _common_scale(sizes: jax.Array, dtype: np.dtype, loss: Loss) -> jax.Array:
    """A factor of the logits' gradient that the products apply in f32, given each token's largest.

    It leaves the largest of all near 1, and their mean exact in `dtype`. Early in training they are
    all alike, and would otherwise share one rounding error.
    """
    sizes = jnp.where(jnp.isfinite(sizes) & (sizes > 2.0**-100), sizes, 0)
    scale = jnp.where(sizes.any(), sizes.max(), 1)
    if loss.options.batch_invariant:
        return jnp.ldexp(jnp.ones_like(scale), jnp.frexp(scale)[1])
    mean = jnp.maximum((sizes / scale).sum(), 1) / jnp.maximum(
        (sizes > 0).sum(dtype=sizes.dtype), 1
    )
    return scale * (mean / lax.reduce_precision(mean, 8, jnp.finfo(dtype).nmant))


def _rescaling(
    softmax: _Softmax, chunk: Operands[jax.Array], labels: jax.Array, loss: Loss
) -> tuple[Rescaling, jax.Array]:
    """Also gives the scale that it leaves out."""
    (z_loss, softcap), room = chunk.scalars, headroom(chunk.x.dtype)
    pull = 2 * z_loss * softmax.log_z

    def counted(x: jax.Array) -> jax.Array:
        return jnp.where(chunk.labels >= 0, x, 0)

    # p - 1 as the other classes' share, which a confident token would otherwise lose.
    at_label = pull * softmax.at_label - softmax.others
    # The floor keeps the quotient below from overflowing.
    largest = jnp.maximum(abs(at_label), abs(1 + pull) * (softmax.others + 2.0**-40))
    scale = _common_scale(
        counted(abs(chunk.weights) * largest / softmax.total), chunk.x.dtype, loss
    )
    share = chunk.weights / scale / softmax.total
    at_label *= room * share
    if loss.has_softcap:
        at_label *= 1 - jnp.square(softmax.picked / softcap)
    how = Rescaling(softmax.largest, counted(share * (1 + pull)), labels, counted(at_label))
    return how, scale / room


class _Results(NamedTuple):
    losses: jax.Array
    of_x: jax.Array | None
    of_w: jax.Array | None


def in_chunks(
    once: Steps, operands: Operands[jax.Array], size: int, class_axes: tuple[Hashable, ...] = ()
) -> list[jax.Array]:
    """For a matrix of tokens. The devices along `class_axes` hold equal shares of the classes."""
    loss, tokens = once.loss, len(operands.x)
    (has_of_x, has_of_w), w = loss.has_gradients, once.prepared(operands.w)
    classes = operands.w.shape[0 if once.is_transposed else 1]
    first_class = lax.axis_index(class_axes) * classes if class_axes else 0

    def add(
        every_label: jax.Array, start: Any, length: int, done: _Results, repeats: int = 1
    ) -> _Results:
        steps = replace(once, repeats=repeats)
        x, labels, weights = (
            lax.dynamic_slice_in_dim(whole, start, length)
            for whole in (operands.x, every_label, operands.weights)
        )
        x = without_ignored(x, labels) if has_of_w else x
        own = labels - first_class
        own = jnp.where(own < classes, own, -1)
        exponentials, spans = steps.exponentials(x, w, own, operands.scalars[1])
        softmax = _softmax(steps, spans, class_axes)
        losses = jnp.where(labels >= 0, softmax.losses(operands.scalars[0]), 0)
        done = done._replace(losses=lax.dynamic_update_slice_in_dim(done.losses, losses, start, 0))
        if not (has_of_x or has_of_w):
            return done
        chunk = Operands(x, w, labels, weights, operands.scalars)
        how, scale = _rescaling(softmax, chunk, own, loss)
        gradient = steps.rescaled(exponentials, spans.maxima, how)
        if done.of_x is not None:
            of_x = steps.gradient_of_x(gradient, w, scale)
            done = done._replace(of_x=lax.dynamic_update_slice_in_dim(done.of_x, of_x, start, 0))
        if has_of_w:
            is_last = isinstance(start, int) and start + length == tokens
            of_w = steps.gradient_of_w(gradient, x, scale, done.of_w, is_last=is_last)
            done = done._replace(of_w=of_w)
        return done

    of_x = jnp.zeros(operands.x.shape, loss.gradient_dtype) if has_of_x else None
    labels, done = operands.labels, _Results(jnp.zeros_like(operands.weights), of_x, None)
    # Outside the loop, the first chunk reads no total, and the last writes the rounded one.
    last = (tokens - 1) // size
    first = min(int(has_of_w), last)
    if first:
        # The barriers keep XLA from starting a chunk early, and so holding two.
        labels, done = lax.optimization_barrier((labels, add(labels, 0, size, done)))
    if first < last:
        done = lax.fori_loop(
            first, last, lambda i, x: add(labels, i * size, size, x, last - first), done
        )
        labels, done = lax.optimization_barrier((labels, done))
    done = add(labels, last * size, tokens - last * size, done)
    return [x for x in done if x is not None]
