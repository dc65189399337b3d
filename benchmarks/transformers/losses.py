"""A language model's last product and its loss, with both gradients."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_nuvec as nv
from benchmarks.jobs.job import Job, program
from benchmarks.transformers.layers import normal

Head = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

_SIZES = (8192, 768, 50257), (32768, 2560, 128256)


def cross_entropy(x: jax.Array, w: jax.Array, labels: jax.Array) -> jax.Array:
    logits = (x @ w).astype(jnp.float32)
    chosen = jnp.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
    return (jax.nn.logsumexp(logits, axis=-1) - chosen).mean()


def _job(tokens: int, width: int, vocabulary: int) -> Job:
    def draw(key: jax.Array) -> tuple[Any, ...]:
        x_key, w_key, labels_key = jax.random.split(key, 3)
        w = normal(w_key, width, vocabulary, scale=width**-0.5)
        labels = jax.random.randint(labels_key, (tokens,), 0, vocabulary)
        return normal(x_key, tokens, width), w, labels

    step = functools.partial(jax.value_and_grad, argnums=(0, 1))
    name = f"loss, {tokens}x{width}x{vocabulary}"
    return program(name, step(cross_entropy), draw, loss=step(nv.linear_cross_entropy))


def jobs(shrink: int) -> list[Job]:
    return [_job(*(math.ceil(size / shrink) for size in sizes)) for sizes in _SIZES]
