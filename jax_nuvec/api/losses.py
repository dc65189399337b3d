"""`linear_cross_entropy`."""

import math
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_nuvec.api.arguments import as_array, in_int32
from jax_nuvec.api.eager.caching import cached
from jax_nuvec.epilogue.evaluation import vary_like, widened
from jax_nuvec.ops.base.precision import resolve_precision
from jax_nuvec.ops.base.settings import current_options
from jax_nuvec.ops.cross_entropy.primitive import loss_p, total_p
from jax_nuvec.ops.cross_entropy.reference import Loss

_NAME = "linear_cross_entropy"
_REDUCTIONS = "mean", "sum", "none"
_MOST_CLASSES = 2**31 - 1


def _check_operands(x: jax.Array, w: jax.Array, labels: jax.Array) -> None:
    for name, array in ("x", x), ("w", w):
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"{_NAME}: {name} must hold real floats; got {array.dtype}")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"{_NAME}: labels must hold integers, one for a token; got {labels.dtype}")
    if w.ndim != 2 or x.shape[-1:] != w.shape[:1]:
        is_embedding = w.ndim == 2 and x.shape[-1:] == w.shape[1:]
        raise ValueError(
            f"{_NAME}: x and w must have shapes [..., D] and [D, V]; got {x.shape} and {w.shape}"
            + (". Pass a tied embedding as w.T" if is_embedding else "")
        )
    if labels.shape != x.shape[:-1]:
        raise ValueError(
            f"{_NAME}: labels must have shape {x.shape[:-1]}, as x of shape {x.shape} has without"
            f" its last axis; got {labels.shape}"
        )
    if isinstance(w.shape[1], int) and w.shape[1] > _MOST_CLASSES:
        raise ValueError(f"{_NAME}: w may have {_MOST_CLASSES:,} columns; got {w.shape[1]:,}")


def _real(name: str, value: Any, dtype: np.dtype) -> jax.Array:
    array = as_array(_NAME, name, value)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{_NAME}: {name} must be real; got {array.dtype}")
    return array.astype(dtype)


def _scalar(name: str, value: Any, dtype: np.dtype) -> jax.Array:
    if (scalar := _real(name, value, dtype)).ndim:
        raise ValueError(f"{_NAME}: {name} must be a scalar; got shape {scalar.shape}")
    return scalar


def _scalars(z_loss: Any, softcap: Any, dtype: np.dtype) -> jax.Array:
    if isinstance(softcap, numbers.Real) and not 0 < float(softcap) < math.inf:
        raise ValueError(f"{_NAME}: softcap must be positive and finite, or None; got {softcap}")
    cap = _scalar("softcap", 1 if softcap is None else softcap, dtype)
    # A traced softcap cannot be refused.
    cap = jnp.where(cap > 0, cap, jnp.nan)
    return jnp.stack([_scalar("z_loss", z_loss, dtype), cap])


def _weights(weights: Any, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    given = _real("weights", 1 if weights is None else weights, dtype)
    axes = zip(given.shape[::-1], shape[::-1], strict=False)
    if given.ndim > len(shape) or any(own not in (1, size) for own, size in axes):
        raise ValueError(
            f"{_NAME}: weights must broadcast to the labels' shape {shape}; got {given.shape}"
        )
    return jnp.broadcast_to(given, shape)


def _sharded_alike(x: jax.Array, *of_tokens: jax.Array) -> list[jax.Array]:
    """On an explicit mesh: as x's tokens are, or else as the others' are."""
    types = [jax.typeof(y).sharding for y in (x, *of_tokens)]
    if (leader := next((y for y in types if any(y.spec.partitions)), None)) is None:
        return [x, *of_tokens]
    tokens = leader.update(spec=jax.P(*leader.spec.partitions[: x.ndim - 1]))
    placed = x if leader is types[0] else jax.reshard(x, tokens)
    return [placed, *(jax.reshard(y, tokens) for y in of_tokens)]


@cached(is_static=lambda keyword, _: keyword == "softcap")
def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    z_loss: ArrayLike = 0.0,
    softcap: ArrayLike | None = None,
) -> jax.Array:
    """The softmax cross-entropy of the logits `x @ w`, in f32, without storing them.

    A sum or a mean keeps its gradients for the backward pass. Inside a `scan` that is
    differentiated from outside, put it under `jax.checkpoint`, or JAX stacks one for each step.

    Args:
      x: [..., D].
      w: [D, V]. Pass a tied embedding as `w.T`, which `jit` reads in place.
      labels: integers of shape [...]. A token whose label is outside 0..V-1 is ignored.
      weights: multiply each token's loss, and broadcast to the labels.
      reduction: "mean" divides the sum by the weight of the tokens that count, and is 0 if that is.
      z_loss: adds this times the square of each token's `logsumexp(logits)`.
      softcap: makes the logits `softcap * tanh(logits / softcap)`.
    """
    named = {"x": x, "w": w, "labels": labels}
    x, w, labels = (as_array(_NAME, name, value) for name, value in named.items())
    _check_operands(x, w, labels)
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"{_NAME}: reduction must be one of {_REDUCTIONS}; got {reduction!r}")
    precision, dtype = resolve_precision(None, x.dtype, w.dtype), jnp.result_type(x, w)
    scalars = _scalars(z_loss, softcap, widened(dtype))
    x, labels, weights = _sharded_alike(
        x, in_int32(labels, w.shape[1]), _weights(weights, labels.shape, scalars.dtype)
    )
    weights = jnp.where(labels >= 0, weights, 0)
    if reduction == "mean":
        total = weights.sum()
        total = jnp.where(jnp.isinf(total), jnp.nan, total)
        weights = jnp.where(total == 0, 0, weights / jnp.where(total == 0, 1, total))
    # The derivative of "none" takes its weights from the cotangents.
    own = lax.stop_gradient(weights) if reduction == "none" else weights
    operands = vary_like([x.astype(dtype), w.astype(dtype), labels, own, scalars])
    loss = Loss(precision, current_options(), softcap is not None, dtype)
    if reduction == "none":
        return weights * loss_p.bind(*operands, loss=loss)[0]
    return total_p.bind(*operands, loss=loss)
