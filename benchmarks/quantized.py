"""Products with quantised weights, beside the same in bf16. Every way reads its own weights."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_nuvec as nv
from benchmarks.jobs.job import Job, program
from benchmarks.transformers import layers

_PRODUCTS = (*((m, 8192, 8192) for m in (1, 16, 128, 4096)), (16, 14336, 4096))
_DEPTH = 8
# The spread of the logarithms of the groups' sizes.
_IMBALANCE = 0.4

Way = Callable[..., jax.Array]


def _job(
    name: str,
    draw: Callable[[jax.Array], tuple[Any, ...]],
    plain: Way | None,
    ours: Way,
    formats: Sequence[str],
    in_format: Way | None = None,
) -> Job:
    """`draw` gives the weights first. `in_format` takes the quantised ones, if `ours` does not."""

    def draw_all(key: jax.Array) -> tuple[Any, ...]:
        weights, *others = draw(key)
        stored = {
            x: jax.tree.map(functools.partial(nv.QuantizedWeight.quantize, format=x), weights)
            for x in formats
        }
        return {"bf16": weights, **stored}, *others

    def reading(format: str, way: Way) -> Way:
        return lambda weights, *others: way(weights[format], *others)

    variants: dict[str, Any] = {x: reading(x, in_format or ours) for x in formats}
    job = program(name, reading("bf16", ours), draw_all, **variants)
    return job._replace(plain=plain and reading("bf16", plain), ours=reading("bf16", ours))


def _product(m: int, n: int, k: int) -> Job:
    def draw(key: jax.Array) -> tuple[Any, ...]:
        w_key, x_key = jax.random.split(key)
        return layers.normal(w_key, k, n, scale=k**-0.5), layers.normal(x_key, m, k)

    ways = (lambda w, x: x @ w), (lambda w, x: nv.matmul(x, w))
    return _job(f"{m}x{n}x{k}", draw, *ways, ("int4", "int8"))


def _groups(groups: int, m: int, n: int, k: int, format: str, imbalance: float) -> Job:
    def draw(key: jax.Array) -> tuple[Any, ...]:
        w_key, x_key, bias_key, choice_key = jax.random.split(key, 4)
        logits = imbalance * jax.random.normal(bias_key, (groups,))
        sizes = jnp.bincount(jax.random.categorical(choice_key, logits, shape=(m,)), length=groups)
        return layers.normal(w_key, groups, k, n, scale=k**-0.5), layers.normal(x_key, m, k), sizes

    def product(w: Any, x: jax.Array, sizes: jax.Array, fp8: str | None = None) -> jax.Array:
        return nv.linear(x, w, group_sizes=sizes, fp8=fp8)

    in_fp8 = functools.partial(product, fp8="block") if format == "fp8" else None
    # XLA's own ragged_dot multiplies every row by every group's weight.
    return _job(f"{groups} groups {m}x{n}x{k}", draw, None, product, [format], in_fp8)


def _decode(sizes: layers.Sizes) -> Job:
    def draw(key: jax.Array) -> tuple[Any, ...]:
        w_key, x_key = jax.random.split(key)
        stacked = layers.draw_weights(w_key, layers.FEED_FORWARD, sizes, _DEPTH)
        return stacked, layers.normal(x_key, sizes.length, sizes.width)

    def model(stacked: Any, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array, w: Any) -> jax.Array:
            return x + 0.1 * nv.matmul(nv.gated_linear(x, w["gate"], w["up"]), w["down"])

        return layers.scanned(layer, x, stacked)

    return _job(
        f"decode, {_DEPTH} layers of {sizes.width}x{sizes.hidden}", draw, None, model, ["int4"]
    )


def jobs(shrink: int) -> list[Job]:
    def shrunk(*sizes: int) -> list[int]:
        return [math.ceil(size / shrink) for size in sizes]

    def groups(sizes: Sequence[int], format: str, imbalance: float) -> Job:
        count, m, n, k = shrunk(*sizes)
        return _groups(count, m, n, k, format, imbalance)

    return [
        *(_product(m, *shrunk(n, k)) for m, n, k in _PRODUCTS),
        groups((32, 128, 5760, 2880), "mxfp4", 0),
        groups((8, 32768, 4096, 4096), "fp8", _IMBALANCE),
        _decode(layers.Sizes(4096, 14336, 16).shrunk(shrink)._replace(length=16)),
    ]
