"""Pads and packs codes, and repeats their scales, into the stored arrays."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.api.quantized.format import Format
from jax_nuvec.api.quantized.granularity import Tile, count, repeat
from jax_nuvec.api.quantized.placement import sharded_like_first
from jax_nuvec.gemm.packing import BLOCK_DEPTH, COLUMN_GRANULE, Packing
from jax_nuvec.ops.dequantize.layout import INT4_BIAS, SCALE_DTYPES, pack_codes
from jax_nuvec.ops.dot.padding import padded

SCALE_NAMES = {dtype: name for name, dtype in SCALE_DTYPES.items()}
# Between neighbouring e2m1 magnitudes. A tie goes to the even code.
_E2M1_MIDPOINTS = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0


class Parts(NamedTuple):
    """What a `QuantizedWeight` is made of."""

    format: Format
    stored: tuple[jax.Array, ...]
    order: jax.Array | None = None


def bits_of(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))


def codes_of(values: jax.Array, kind: str) -> jax.Array:
    """As uint8. Integers must be in range, and floats round to the nearest e2m1."""
    if kind == "e2m1":
        wide = values.astype(np.float32)
        passed = (abs(wide) >= x if i % 2 else abs(wide) > x for i, x in enumerate(_E2M1_MIDPOINTS))
        return sum((x.astype(np.uint8) for x in passed), jnp.signbit(wide).astype(np.uint8) << 3)
    if kind == "e4m3":
        return bits_of(values)
    return bits_of(values.astype(np.int8) + (INT4_BIAS if kind == "int4" else 0))


def with_nan(scales: jax.Array, is_valid: jax.Array) -> jax.Array:
    """For a fault that is found in traced data, where nothing can be raised."""
    nan = np.array(np.nan, scales.dtype).view(f"uint{8 * scales.dtype.itemsize}")
    return lax.bitcast_convert_type(jnp.where(is_valid, bits_of(scales), nan), scales.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _stored(
    format: Format, tile: Tile, codes: jax.Array, scales: jax.Array, *zero_points: jax.Array
) -> tuple[jax.Array, ...]:
    (*leading, k, n), (kind, size, *_) = codes.shape, format.packing
    whole = k + format.padding[0], n + format.padding[1]
    repeats = Tile(tile.rows and tile.rows // size, tile.columns)

    def for_each_group(x: jax.Array) -> jax.Array:
        x = repeats.spread(jnp.broadcast_to(x, (*leading, *x.shape[-2:])), count(k, size), n)
        return padded(x, whole[0] // size, whole[1])

    of_groups = [for_each_group(x) for x in (bits_of(scales), *zero_points)]
    codes = padded(codes, *whole)
    if whole[0] > k:
        # Padded rows meet zeros in x, so they must not overflow: they take the code nearest to 0.
        zero = repeat(of_groups[1], size, whole[0], -2) if zero_points else None
        if kind == "int4":
            zero = jnp.uint8(INT4_BIAS) if zero is None else jnp.minimum(zero, 15)
        if zero is not None:
            is_real = lax.broadcasted_iota(np.int32, codes.shape, codes.ndim - 2) < k
            codes = jnp.where(is_real, codes, zero)
    return pack_codes(codes, kind), *of_groups


def store(
    kind: str,
    tile: Tile,
    codes: jax.Array,
    scales: jax.Array,
    zero_points: jax.Array | None = None,
    *,
    dtype: np.dtype | None = None,
    is_unsigned: bool = False,
) -> Parts:
    """Codes and zero points are uint8, as they are stored. There is a scale for each tile."""
    if dtype is None:
        dtype = np.dtype(jnp.bfloat16) if scales.dtype.itemsize == 1 else scales.dtype
    if kind == "e4m3":
        scales = scales.astype(np.float32)
    (k, n), size = codes.shape[-2:], math.gcd(tile.rows or BLOCK_DEPTH, BLOCK_DEPTH)
    packing = Packing(kind, size, SCALE_NAMES[scales.dtype], zero_points is not None)
    padding = -k % BLOCK_DEPTH, -n % COLUMN_GRANULE
    format = Format(packing, padding, dtype, tile.rows is None, tile.columns, is_unsigned)
    format = format._replace(uncut=(k if padding[0] else None, n if padding[1] else None))
    rest = () if zero_points is None else (zero_points,)
    pack = functools.partial(_stored, format, tile)
    return Parts(format, sharded_like_first(pack, codes, scales, *rest))
