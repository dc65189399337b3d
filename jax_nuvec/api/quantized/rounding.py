"""Quantises a weight by rounding to nearest."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.api.arguments import as_array
from jax_nuvec.api.quantized.format import BLOCK_COLUMNS, DTYPES
from jax_nuvec.api.quantized.frozen import frozen
from jax_nuvec.api.quantized.granularity import Tile, checked_group_size, count
from jax_nuvec.api.quantized.placement import sharded_like_first
from jax_nuvec.api.quantized.storing import Parts, bits_of, codes_of, store, with_nan
from jax_nuvec.gemm.packing import CODE_BITS
from jax_nuvec.ops.dot.padding import padded
from jax_nuvec.ops.fp8.scales import E4M3, fitted_scale, quantized

_NAME = "QuantizedWeight.quantize"
# Each format's codes, and its default tile.
_FORMATS = {
    "int8": ("int8", Tile(None, 1)),
    "int4": ("int4", Tile(128, 1)),
    "fp8": ("e4m3", Tile(128, BLOCK_COLUMNS)),
    "mxfp4": ("e2m1", Tile(32, 1)),
}
_E2M1_LARGEST_EXPONENT = 2
Rounded = tuple[jax.Array, jax.Array, jax.Array | None]
"""Codes, scales and any zero points."""


def _largest(x: jax.Array, tile: Tile) -> jax.Array:
    """In each tile, and at least 0."""
    *leading, k, n = x.shape
    down, across = count(k, tile.rows), count(n, tile.columns)
    rows, columns = tile.rows or k, tile.columns or n
    tiles = padded(x, down * rows, across * columns).reshape(*leading, down, rows, across, columns)
    return tiles.max((-3, -1), initial=0)


def _rounded_up(steps: jax.Array, dtype: np.dtype) -> jax.Array:
    """So that no value is clipped. It is never 0, nor an f32 that a device may flush to 0."""
    least = max(float(jnp.finfo(dtype).smallest_subnormal), float(np.finfo(np.float32).tiny))
    steps = jnp.maximum(steps, least)
    # Without the barrier XLA may drop a rounding that a widening follows.
    near = lax.optimization_barrier(steps.astype(dtype))
    bits = jnp.where(near.astype(np.float32) < steps, bits_of(near) + 1, bits_of(near))
    return lax.bitcast_convert_type(bits, dtype)


def _to_integers(x: jax.Array, kind: str, tile: Tile, dtype: np.dtype, is_affine: bool) -> Rounded:
    half, (k, n) = 2 ** (CODE_BITS[kind] - 1), x.shape[-2:]
    above, below, levels = _largest(x, tile), _largest(-x, tile), 2 * half - 1
    exact = above / levels + below / levels if is_affine else jnp.maximum(above, below) / (half - 1)
    scales = _rounded_up(exact, dtype)
    steps = tile.spread(scales.astype(np.float32), k, n)
    values = jnp.round(x / steps)
    # Near the dtype's largest number, the nearest level may lie beyond it.
    values -= jnp.where(abs(values) * steps > float(jnp.finfo(dtype).max), jnp.sign(values), 0)
    if not is_affine:
        return codes_of(jnp.clip(values, 1 - half, half - 1), kind), scales, None
    zeros = jnp.minimum(jnp.round(below / scales.astype(np.float32)), levels) - half
    values = jnp.clip(values + tile.spread(zeros, k, n), -half, half - 1)
    return codes_of(values, kind), scales, codes_of(zeros, kind)


def _to_fp8(x: jax.Array, tile: Tile) -> Rounded:
    scales = fitted_scale(bits_of(_largest(abs(x), tile)), E4M3)
    return bits_of(quantized(x, tile.spread(scales, *x.shape[-2:]), E4M3)), scales, None


def _to_mxfp4(x: jax.Array, tile: Tile) -> Rounded:
    """As OCP MX: the largest value takes e2m1's largest exponent, and saturates at 6."""
    exponents = (bits_of(_largest(abs(x), tile)) >> 23).astype(np.int32) & 0xFF
    exponents = jnp.maximum(exponents - _E2M1_LARGEST_EXPONENT, 0)
    reciprocals = lax.bitcast_convert_type((2 * 127 - exponents) << 23, np.float32)
    codes = codes_of(x * tile.spread(reciprocals, *x.shape[-2:]), "e2m1")
    return codes, lax.bitcast_convert_type(exponents.astype(np.uint8), jnp.float8_e8m0fnu), None


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _round(w: jax.Array, kind: str, tile: Tile, is_affine: bool) -> Rounded:
    is_finite = jnp.isfinite(w)
    x = jnp.where(is_finite, w, 0).astype(np.float32)
    if kind in ("e4m3", "e2m1"):
        codes, scales, zeros = (_to_fp8 if kind == "e4m3" else _to_mxfp4)(x, tile)
    else:
        codes, scales, zeros = _to_integers(x, kind, tile, w.dtype, is_affine)
    return codes, with_nan(scales, _largest((~is_finite).astype(np.uint8), tile) == 0), zeros


def _tile(format: str, group_size: Any, per_tensor: bool) -> Tile:
    default = _FORMATS[format][1]
    is_default = isinstance(group_size, str) and group_size == "auto"
    if per_tensor and not (is_default or group_size is None):
        raise ValueError(f"{_NAME}: per_tensor cannot go with group_size={group_size!r}")
    if per_tensor or group_size is None:
        tile = Tile(None, None if per_tensor else 1)
    elif is_default:
        tile = default
    else:
        tile = default._replace(rows=checked_group_size(_NAME, group_size))
    if format == "mxfp4" and tile != default:
        raise ValueError(f"{_NAME}: mxfp4 has a scale for each group of 32, and no other choice")
    if format == "fp8" and tile.rows not in (None, default.rows):
        raise ValueError(
            f"{_NAME}: fp8 takes group_size=128 for 128×128 blocks, group_size=None for columns, or"
            f" per_tensor=True; got group_size={group_size}"
        )
    return tile


def quantize(w: Any, format: str, group_size: Any, zero_points: bool, per_tensor: bool) -> Parts:
    if not isinstance(format, str) or format not in _FORMATS:
        raise ValueError(f"{_NAME}: format must be one of {list(_FORMATS)}; got {format!r}")
    w, kind = as_array(_NAME, "w", w), _FORMATS[format][0]
    if w.dtype not in DTYPES.values():
        raise TypeError(
            f"{_NAME}: w must be one of {list(DTYPES)}; got {w.dtype}. For values that are"
            " quantised already, use from_values."
        )
    if w.ndim < 2:
        raise ValueError(f"{_NAME}: w must be [..., K, N]; got shape {w.shape}")
    if not isinstance(zero_points, bool):
        raise TypeError(f"{_NAME}: zero_points must be True or False; got {zero_points!r}")
    if zero_points and format not in ("int4", "int8"):
        raise ValueError(f"{_NAME}: only int4 and int8 have zero points; got {format!r}")
    tile = _tile(format, group_size, per_tensor)
    rounded = sharded_like_first(lambda x: _round(x, kind, tile, zero_points), frozen(w))
    return store(kind, tile, *rounded, dtype=w.dtype)
