"""Random `QuantizedWeight`s with their values in float64, and checkpoints' arrays."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from checks import bf16, f16, f32, widened

import jax_nuvec as nv

E8M0 = np.dtype(jnp.float8_e8m0fnu)
RANGES = {"int8": (-128, 128), "int4": (-8, 8), "uint4": (0, 16)}


class Kind(NamedTuple):
    values: str
    scales: np.dtype
    rows: int | None
    columns: int | None = 1
    has_zero_points: bool = False

    def __str__(self):
        return f"{self.values}-{self.scales}-{self.rows}x{self.columns}" + "-z" * self[-1]


KINDS = (
    *(Kind("int4", bf16, 128), Kind("uint4", f16, 32, 1, True), Kind("int4", f32, 64, 1, True)),
    *(Kind("int8", bf16, None), Kind("int8", f16, 256, 1, True), Kind("uint4", bf16, 96)),
    *(Kind("float4_e2m1fn", E8M0, 32), Kind("float4_e2m1fn", bf16, 32)),
    *(Kind("float8_e4m3fn", f32, 128, 128), Kind("float8_e4m3fn", f32, None, None)),
    Kind("float8_e4m3fn", bf16, None),
)


def every_value(name):
    if name in RANGES:
        return np.arange(*RANGES[name]).astype(name)
    return np.arange(16 if "4_" in name else 256, dtype=np.uint8).view(name)


def for_each_value(x, rows, columns, k, n):
    return widened(x)[..., np.arange(k)[:, None] // (rows or k), np.arange(n) // (columns or n)]


def draw_values(rng, kind, shape):
    """`from_values`' arrays. The weight's values are of size 1 or so."""
    (*leading, k, n), choices = shape, every_value(kind.values)
    choices = choices[np.isfinite(widened(choices))]
    tiles = *leading, -(-k // (kind.rows or k)), -(-n // (kind.columns or n))
    scales = (2 ** rng.uniform(-2, 1, tiles) / abs(widened(choices)).max()).astype(kind.scales)
    zeros = rng.choice(choices, tiles).astype(np.int8) if kind.has_zero_points else None
    return rng.choice(choices, shape), scales, zeros


def exact(kind, values, scales, zeros):
    zeros, scales = (
        0 if x is None else for_each_value(x, kind.rows, kind.columns, *values.shape[-2:])
        for x in (zeros, scales)
    )
    return (widened(values) - zeros) * scales


# Compiled whole, which is quicker than step by step.
from_values = jax.jit(nv.QuantizedWeight.from_values, static_argnames="group_size")


def from_gptq(qweight, scales, qzeros, g_idx, **keywords):
    read = functools.partial(nv.QuantizedWeight.from_gptq, g_idx=g_idx, **keywords)
    return jax.jit(read)(qweight, scales, qzeros)


def draw(rng, kind, shape):
    given = draw_values(rng, kind, shape)
    return from_values(*given, group_size=kind.rows), exact(kind, *given)


def in_words(fields, bits, order=None):
    """int32 along the last axis. A word's i-th lowest field is its run's `order[i]`-th."""
    runs = fields.reshape(*fields.shape[:-1], -1, 32 // bits).astype(np.int64)
    runs = runs if order is None else runs[..., order]
    return (runs @ (2**bits) ** np.arange(32 // bits)).astype(np.uint32).view(np.int32)


def draw_affine(rng, bits, shape, groups):
    """Unsigned codes, zero points and f16 scales, and their values. `groups` is each row's."""
    *leading, _, n = shape
    tiles, groups = (*leading, groups.max() + 1, n), np.broadcast_to(groups, shape[:-1])[..., None]
    codes, zeros = rng.integers(0, 2**bits, shape), rng.integers(0, 2**bits, tiles)
    zeros[..., 0, :2] = 0, 2**bits - 1
    scales = (rng.uniform(0.5, 2, tiles) / 2**bits).astype(f16)
    own_zeros, own_scales = (np.take_along_axis(widened(x), groups, -2) for x in (zeros, scales))
    return codes, zeros, scales, (codes - own_zeros) * own_scales


def draw_gptq(rng, shape, bits=4, size=32, *, act_order=True, offset=1):
    """qweight, scales, qzeros and g_idx, and the values."""
    g_idx = np.broadcast_to(np.arange(shape[-2], dtype=np.int32) // size, shape[:-1])
    g_idx = rng.permuted(g_idx, axis=-1) if act_order else g_idx
    codes, zeros, scales, values = draw_affine(rng, bits, shape, g_idx)
    qzeros = in_words(zeros - offset, bits)  # A field of -1 borrows, as in GPTQModel's files.
    return (in_words(codes.mT, bits).mT, scales, qzeros, g_idx), values


def draw_act_order(rng, shape):
    arrays, values = draw_gptq(rng, shape)
    return from_gptq(*arrays), values
