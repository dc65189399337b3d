"""A fine-grained layer of experts, forward and backward, given its router's choices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_nuvec as nv
from benchmarks.jobs.job import Job, program
from benchmarks.transformers import layers
from benchmarks.transformers.layers import Sizes

# With the number of experts, of those that a token takes, and any FP8 recipes.
_LAYERS = (Sizes(2560, 1280, 16384), 64, 4, ("block",)), (Sizes(1536, 256, 24576), 128, 8, ())
# The spread of the experts' biases in the router, which makes their loads uneven.
_IMBALANCE = 0.3


@jax.custom_vjp
def _permuted(x: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """Its derivative is a gather too, where JAX's would be a slower scatter."""
    return x[order]


_permuted.defvjp(
    lambda x, order, inverse: (x[order], inverse), lambda inverse, g: (g[inverse], None, None)
)


def _by_ragged_dot(
    x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, indices: Any, weights: Any
) -> jax.Array:
    order = jnp.argsort(indices.ravel())
    inverse, sizes = jnp.argsort(order), jnp.bincount(indices.ravel(), length=len(up))
    rows = _permuted(jnp.repeat(x, indices.shape[1], 0), order, inverse)
    product = functools.partial(lax.ragged_dot, group_sizes=sizes)
    answers = layers.feed_forward(rows, {"gate": gate, "up": up, "down": down}, product)
    by_token = _permuted(answers, inverse, order).reshape(*indices.shape, -1)
    return (by_token * weights[..., None]).sum(1).astype(x.dtype)


def _step(
    layer: Callable[..., jax.Array], cotangent: jax.Array, indices: Any, *learned: Any
) -> Any:
    result, pull_back = jax.vjp(lambda *x: layer(*x[:-1], indices, x[-1]), *learned)
    return result, pull_back(cotangent)


def _job(sizes: Sizes, experts: int, top_k: int, recipes: tuple[str, ...]) -> Job:
    def draw(key: jax.Array) -> tuple[Any, ...]:
        x_key, weights_key, router_key, bias_key = jax.random.split(key, 4)
        cotangent, x = layers.normal(x_key, 2, sizes.length, sizes.width)
        logits = jax.random.normal(router_key, (sizes.length, experts))
        logits += _IMBALANCE * jax.random.normal(bias_key, (1, experts))
        shares, indices = lax.top_k(jax.nn.softmax(logits), top_k)
        weights = layers.draw_weights(weights_key, layers.FEED_FORWARD, sizes, experts)
        return cotangent, indices, x, *weights.values(), shares

    name = f"experts, {sizes.length}x{sizes.width}x{sizes.hidden}, {top_k} of {experts}"
    ways = {x or "direct": functools.partial(nv.experts, fp8=x) for x in (None, *recipes)}
    variants: dict[str, Any] = {x: functools.partial(_step, layer) for x, layer in ways.items()}
    # XLA's own ragged_dot multiplies every row by every expert, in tens of GB.
    return program(name, functools.partial(_step, _by_ragged_dot), draw, **variants)._replace(
        plain=None
    )


def jobs(shrink: int) -> list[Job]:
    return [
        _job(x.shrunk(shrink), max(top_k, math.ceil(n / shrink)), top_k, recipes)
        for x, n, top_k, recipes in _LAYERS
    ]
