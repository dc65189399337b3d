"""The jobs that are whole layers, most of them under `scan`."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

import jax_nuvec as nv
from benchmarks.jobs.job import Job, program
from benchmarks.transformers import layers
from benchmarks.transformers.layers import Sizes, Weights
from benchmarks.transformers.losses import Head, cross_entropy

_DEPTH = 8
_GPT2 = Sizes(width=768, hidden=3072, length=1024, heads=12, vocabulary=50257)
_LLAMA_1B = Sizes(width=2048, hidden=8192, length=2048, heads=16, vocabulary=128256)
_LLAMA_8B = Sizes(width=4096, hidden=14336, length=2048, heads=32)


def _feed_forward_stack(sizes: Sizes, scale: float, key: jax.Array) -> tuple[Weights, jax.Array]:
    weights_key, x_key = jax.random.split(key)
    stacked = layers.draw_weights(weights_key, layers.FEED_FORWARD, sizes, _DEPTH)
    return stacked, layers.normal(x_key, sizes.length, sizes.width, scale=scale)


def _decode(sizes: Sizes) -> Job:
    def direct(x: jax.Array, weights: Weights) -> jax.Array:
        return nv.matmul(nv.gated_linear(x, weights["gate"], weights["up"]), weights["down"])

    def model(feed_forward: Callable[..., jax.Array], stacked: Weights, x: jax.Array) -> jax.Array:
        return layers.scanned(lambda x, weights: x + 0.1 * feed_forward(x, weights), x, stacked)

    return program(
        f"decode, {_DEPTH} layers",
        functools.partial(model, layers.feed_forward),
        functools.partial(_feed_forward_stack, sizes, 1),
        direct=functools.partial(model, direct),
    )


def _training(sizes: Sizes) -> Job:
    def loss(matmul: layers.Matmul, stacked: Weights, x: jax.Array) -> jax.Array:
        y = layers.scanned(lambda x, w: x + layers.feed_forward(x, w, matmul), x, stacked)
        return y.astype(jnp.float32).var()

    return program(
        f"training, {_DEPTH} layers",
        jax.grad(functools.partial(loss, jnp.matmul)),
        # With no normalisation, larger values would blow up through the gates.
        functools.partial(_feed_forward_stack, sizes, 0.5),
        direct=jax.grad(functools.partial(loss, nv.matmul)),
    )


def _in_fp8(step: Callable[..., Any], *recipes: str) -> dict[str, Any]:
    return {recipe: nv.accelerate(step, fp8=recipe) for recipe in recipes}


def _block(name: str, sizes: Sizes, batch: int) -> Job:
    def loss(weights: Weights, x: jax.Array) -> jax.Array:
        return jnp.square(layers.layer(x, weights, sizes.heads).astype(jnp.float32)).mean()

    def draw(key: jax.Array) -> tuple[Any, ...]:
        weights_key, x_key = jax.random.split(key)
        weights = layers.draw_weights(weights_key, layers.GATED_LAYER, sizes)
        return weights, layers.normal(x_key, batch, sizes.length, sizes.width)

    step = jax.grad(loss, (0, 1))
    return program(name, step, draw, **_in_fp8(step, "tensor", "block"))


def _language_model(
    name: str, weight_names: Collection[str], sizes: Sizes, depth: int, batch: int, *recipes: str
) -> Job:
    def loss(
        parameters: tuple[jax.Array, Weights], tokens: jax.Array, head: Head = cross_entropy
    ) -> jax.Array:
        embedding, stacked = parameters
        layer = functools.partial(layers.layer, heads=sizes.heads)
        x = layers.scanned(layer, embedding[tokens], stacked)
        return head(x, embedding.T, jnp.roll(tokens, -1, axis=1))

    def draw(key: jax.Array) -> tuple[Any, ...]:
        embedding_key, weights_key, tokens_key = jax.random.split(key, 3)
        embedding = layers.normal(embedding_key, sizes.vocabulary, sizes.width, scale=0.02)
        stacked = layers.draw_weights(weights_key, weight_names, sizes, depth)
        tokens = jax.random.randint(tokens_key, (batch, sizes.length), 0, sizes.vocabulary)
        return (embedding, stacked), tokens

    fused = nv.accelerate(jax.grad(functools.partial(loss, head=nv.linear_cross_entropy)))
    variants = {"outside": jax.grad(nv.accelerate(loss)), "loss": fused}
    return program(name, jax.grad(loss), draw, **variants, **_in_fp8(jax.grad(loss), *recipes))


def jobs(shrink: int) -> list[Job]:
    gpt2, llama_1b, llama_8b = (sizes.shrunk(shrink) for sizes in (_GPT2, _LLAMA_1B, _LLAMA_8B))
    every_job = (
        _decode(llama_8b._replace(length=16)),
        _training(_LLAMA_1B._replace(length=8192).shrunk(shrink)),
        _block("llama-8b block", llama_8b, batch=4),
        _language_model("gpt2 bf16", layers.GELU_LAYER, gpt2, 12, 8),
        _language_model("llama-1b bf16", layers.GATED_LAYER, llama_1b, 16, 4, "tensor"),
    )
    # The names hold no sizes, and a report takes the last line of each name.
    return [job._replace(name=job.name + f" / {shrink}" * (shrink > 1)) for job in every_job]
