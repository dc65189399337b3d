"""Draws a case's operands on the device, and computes its float64 reference."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import fp8, ragged
from benchmarks.case import ALPHA, BETA, DTYPES, Case
from benchmarks.fusions import FUSIONS
from benchmarks.streams import STREAMS, StreamReference
from benchmarks.wide_range import WIDE_RANGE
from jax_nuvec.measurement.machine import on_gpu
from jax_nuvec.measurement.verification import Reference

Operands = tuple[jax.Array, ...]
Pair = tuple[jax.Array, jax.Array]


def _heavy_tailed(x: jax.Array) -> jax.Array:
    """Log-normal magnitudes, as gradients have."""
    return jnp.sign(jnp.flip(x)) * jnp.exp(2 * x)


def _badly_scaled(a: jax.Array, b: jax.Array) -> Pair:
    """The product is that of normal data, but no scale suits a whole row or column."""
    exponents = np.random.default_rng(0).integers(-20, 21, a.shape[-1])
    scales = np.ldexp(np.float32(1), exponents)
    return a * scales, b * (1 / scales)[:, None]


def _in_every_row(value: float, a: jax.Array, b: jax.Array) -> Pair:
    return jnp.where(a == a.max(-1, keepdims=True), value, a), b


# Each turns normal a[M, K] and b[K, N] into its kind of data.
DISTRIBUTIONS: dict[str, Callable[[jax.Array, jax.Array], Pair]] = {
    "normal": lambda a, b: (a, b),
    "positive": lambda a, b: (abs(a), abs(b)),
    "softmax": lambda a, b: (jax.nn.softmax(a), b),
    "peaked-softmax": lambda a, b: (jax.nn.softmax(10 * a), b),
    "heavy-tailed": lambda a, b: (_heavy_tailed(a), _heavy_tailed(b)),
    "triangular": lambda a, b: (jnp.tril(a), jnp.tril(b)),
    "badly-scaled": _badly_scaled,
    "huge": lambda a, b: (a * 2.0**45, b * 2.0**45),
    "one-inf": lambda a, b: (a.at[..., 0, 0].set(jnp.inf), b),
    "inf-rows": functools.partial(_in_every_row, jnp.inf),
    "nan-rows": functools.partial(_in_every_row, jnp.nan),
}


def transposed_by(layout: str, a: Any, b: Any) -> tuple[Any, Any]:
    """From how operands are multiplied to how they are stored, or back; in any array library."""
    return (
        a.swapaxes(-1, -2) if layout[0] == "t" else a,
        b.swapaxes(-1, -2) if layout[1] == "t" else b,
    )


def _draw_stream(case: Case, count: int, seed: int) -> Operands:
    keys = jax.random.split(jax.random.key(seed), count)
    return tuple(jax.random.normal(x, case.stream_shape).astype(DTYPES[case.dtype]) for x in keys)


def _host_drawer(case: Case) -> Callable[[int], Operands]:
    """Every seed gives the same values, in new buffers."""

    @functools.cache
    def on_host() -> list[np.ndarray]:
        pair = transposed_by(case.layout, *WIDE_RANGE[case.data](case.m, case.n, case.k))
        return [x.astype(DTYPES[case.dtype], order="C") for x in pair]

    return lambda _: tuple(map(jnp.array, on_host()))


def drawer(case: Case) -> Callable[[int], Operands]:
    """A function from a seed to the operands, as they are stored."""
    if case.dtype == "fp8":
        return jax.jit(functools.partial(fp8.draw, case))
    if case.groups:
        return jax.jit(functools.partial(ragged.draw, case))
    if case.stream:
        return jax.jit(functools.partial(_draw_stream, case, STREAMS[case.stream].operands))
    if case.data in WIDE_RANGE:
        return _host_drawer(case)
    batch = (case.batch,) if case.batch > 1 else ()
    shapes = (*batch, case.m, case.k), (*batch, case.k, case.n), (case.n,)

    @jax.jit
    def draw(seed: int) -> Operands:
        a, b, bias = map(jax.random.normal, jax.random.split(jax.random.key(seed), 3), shapes)
        pair = transposed_by(case.layout, *DISTRIBUTIONS[case.data](a, b))
        return tuple(x.astype(DTYPES[case.dtype]) for x in (*pair, *[bias] * case.has_bias))

    @jax.jit
    def draw_layer(seed: int) -> Operands:
        """Weights scaled as a layer's are, so that the sums land where an activation bends."""
        x_key, bias_key, *weight_keys = jax.random.split(jax.random.key(seed), 2 + case.weights)
        x, bias = jax.random.normal(x_key, shapes[0]), jax.random.normal(bias_key, shapes[2])
        weights = (jax.random.normal(key, shapes[1]) * case.k**-0.5 for key in weight_keys)
        return tuple(y.astype(DTYPES[case.dtype]) for y in (x, *weights, *[bias] * case.has_bias))

    return draw_layer if case.fusion else draw


def reference_for(case: Case, operands: Operands) -> Reference:
    if case.dtype == "fp8":
        return fp8.reference(case, *map(np.asarray, operands))
    if case.groups:
        return ragged.GroupsReference(*map(np.asarray, operands))
    if case.stream:
        return StreamReference(STREAMS[case.stream], *map(np.asarray, operands))
    if case.fusion:
        return FUSIONS[case.fusion].reference(*map(np.asarray, operands))
    a, b, *bias = map(np.asarray, operands)
    a, b = transposed_by(case.layout, a, b)
    if bias:
        return Reference(a, b, BETA * bias[0].astype(np.float64), ALPHA)
    return Reference(a, b, flushes_subnormals=not on_gpu())
