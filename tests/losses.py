"""The cross-entropy and its gradients in float64, with bounds on the error of each element."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from checks import F32_SUM, assert_close, bf16, f16, normal, widened

import jax_nuvec as nv


class Expected(NamedTuple):
    value: np.ndarray
    bound: np.ndarray


def draw_head(rng, tokens, features, classes, dtype=bf16, *, spread=2.0, ignored=0.1):
    """`spread` is the logits' standard deviation."""
    shape = np.atleast_1d(tokens).tolist()
    w = normal(rng, (features, classes)) * spread / np.sqrt(max(features, 1))
    labels = np.where(rng.random(shape) < ignored, -100, rng.integers(0, classes, shape))
    return normal(rng, (*shape, features), dtype), w.astype(dtype), labels.astype(np.int32)


def in_float64(
    x,
    w,
    labels,
    *,
    weights=None,
    reduction="mean",
    z_loss=0.0,
    softcap=None,
    pull=1.0,
    has_exact_logits=False,
):
    """The loss and the gradients for x, w and the weights, given the cotangent `pull`."""
    dtype, shape, classes = x.dtype, labels.shape, w.shape[1]
    labels = np.asarray(labels).ravel()
    counted = (labels >= 0) & (labels < classes)
    x, w = np.where(counted[:, None], widened(x).reshape(len(labels), len(w)), 0), widened(w)
    weights = widened(np.broadcast_to(1 if weights is None else weights, shape)).ravel()
    weights = np.where(counted, weights, 0)
    logits, slope = x @ w, np.ones(1)
    # Of any logit of the token, and so of each of its probabilities' logarithms.
    slip = 2 * F32_SUM * (abs(x) @ abs(w)).max(1) + 2.0**-20
    if softcap:
        logits, slope = softcap * np.tanh(logits / softcap), 1 - np.tanh(logits / softcap) ** 2
    largest = logits.max(1)
    log_z = largest + np.log(np.exp(logits - largest[:, None]).sum(1))
    p, is_label = np.exp(logits - log_z[:, None]), np.arange(classes) == labels[:, None]
    others = np.where(is_label, 0, p).sum(1)
    gap = log_z - np.where(is_label, logits, 0).sum(1)
    entropy = np.where(others < 0.5, -np.log1p(-np.minimum(others, 0.5)), gap)
    losses = np.where(counted, entropy + z_loss * log_z**2, 0)
    slips = (2.0**-16 if has_exact_logits else slip + 2.0**-21 * abs(logits).max(1)) * counted
    loss_bounds = slips * (1 + 2 * abs(z_loss * log_z)) + 2.0**-21 * abs(losses)

    total = weights.sum() if reduction == "mean" else 1.0
    pulls = np.broadcast_to(widened(pull), shape).ravel() * (1 / total if total else 0)
    shares = (weights * pulls)[:, None] * slope
    z_term = 2 * z_loss * log_z[:, None] * p
    entropy_term = np.where(is_label, -others[:, None], p)
    gradient = shares * (entropy_term + z_term)
    # An exponential and then its gradient are rounded to the operands' dtype.
    error = np.expm1(2 * slips)[:, None] + float(jnp.finfo(dtype).eps) + F32_SUM
    terms = abs(weights * pulls)[:, None] * (abs(entropy_term) + abs(z_term))
    bounds = terms * (error * slope + (softcap is not None) * (2.0**-21 + slips[:, None]))
    tiniest = 2.0**-38 if dtype == f16 else 2.0**-120
    bounds += tiniest * (abs(weights * pulls) * (1 + abs(2 * z_loss * log_z))).max(initial=0)
    bounds *= counted[:, None]

    if reduction == "none":
        loss = Expected(*((weights * y).reshape(shape) for y in (losses, 2 * loss_bounds)))
    else:
        scale = 1 / total if total else 0
        loss = Expected(scale * weights @ losses, abs(scale * weights) @ (2 * loss_bounds))
    mean = loss if reduction == "mean" else Expected(0, 0)
    of_weights = (losses - mean.value) * pulls, (2 * loss_bounds + mean.bound) * abs(pulls)
    return (
        loss,
        Expected(*(y.reshape(*shape, -1) for y in (gradient @ w.T, bounds @ abs(w).T))),
        Expected(x.T @ gradient, abs(x).T @ bounds),
        Expected(*((y * counted).reshape(shape) for y in of_weights)),
    )


def assert_within(actual, expected, roundings=0):
    """`roundings` counts those to its dtype beside the last."""
    extra = roundings * float(jnp.finfo(actual.dtype).eps) / 2 * np.abs(expected.value)
    assert_close(actual, np.asarray(expected.value), np.abs(expected.bound) + extra, 1)


def step(x, stored, labels, weights=None, pull=1.0, *, is_tied=False, **keywords):
    """The loss, and the gradients of its arrays. A tied w is the transpose of `stored`."""

    def loss(x, stored, weights):
        w = stored.T if is_tied else stored
        return nv.linear_cross_entropy(x, w, labels, weights=weights, **keywords)

    value, pull_back = jax.vjp(loss, x, stored, weights)
    return value, *pull_back(jnp.full_like(value, pull))


def loss_and_gradients(x, w, labels, *, weights=None, pull=1.0, is_tied=False, **keywords):
    """As `in_float64` gives them."""
    run = jax.jit(functools.partial(step, is_tied=is_tied, **keywords))
    stored = np.ascontiguousarray(w.T) if is_tied else w
    value, of_x, of_w, of_weights = run(x, stored, labels, weights, np.float32(pull))
    return value, of_x, np.asarray(of_w).T if is_tied else of_w, of_weights


def assert_loss_is_right(x, w, labels, *, is_tied=False, **keywords):
    actual = loss_and_gradients(x, w, labels, is_tied=is_tied, **keywords)
    assert [y.dtype for y in actual[:3]] == [np.float32, x.dtype, w.dtype]
    # The gradients of a sum are rounded before they meet its cotangent.
    roundings = int("pull" in keywords and keywords.get("reduction") != "none")
    for found, expected in zip(actual, in_float64(x, w, labels, **keywords), strict=True):
        if found is not None:
            assert_within(found, expected, roundings)
    return actual


def in_chunks_of(tokens, x, w):
    """Bounds the workspace so that a chunk has this many tokens."""
    return nv.options(max_workspace_bytes=tokens * sum(w.shape) * x.dtype.itemsize)
