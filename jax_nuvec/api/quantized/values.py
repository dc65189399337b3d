"""Between the stored arrays and plain values, scales and zero points."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.api.arguments import as_array
from jax_nuvec.api.quantized.format import BLOCK_COLUMNS, Format
from jax_nuvec.api.quantized.frozen import frozen
from jax_nuvec.api.quantized.granularity import SMALLEST_GROUP, count, repeat, tile_of
from jax_nuvec.api.quantized.storing import SCALE_NAMES, Parts, codes_of, store, with_nan
from jax_nuvec.ops.dequantize.layout import INT4_BIAS, SCALE_DTYPES, code_values, unpack_codes

_NAME = "QuantizedWeight.from_values"
_SIGNED = {"int8": "int8", "int4": "int4", "e4m3": "float8_e4m3fn", "e2m1": "float4_e2m1fn"}
_KINDS = {dtype: kind for kind, dtype in _SIGNED.items()} | {"uint4": "int4"}
_ZERO_POINT_RANGES = {"int8": (-128, 127), "int4": (-8, 8), "uint4": (0, 16)}
Values = tuple[jax.Array, jax.Array, jax.Array | None]


def as_scales(function: str, value: Any) -> jax.Array:
    scales = as_array(function, "scales", value)
    if scales.dtype not in SCALE_NAMES:
        accepted = [x.name for x in SCALE_NAMES]
        raise TypeError(f"{function}: scales must be one of {accepted}; got {scales.dtype}")
    return frozen(scales)


def _with_rank(name: str, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if x.size == 1 and x.ndim < len(shape):
        return x.reshape((1,) * len(shape))
    leading = zip(x.shape[:-2], shape, strict=False)
    if x.ndim != len(shape) or any(own not in (1, size) for own, size in leading):
        raise ValueError(
            f"{_NAME}: {name} must be a scalar, or [..., groups along K, N or ceil(N / 128) or 1]"
            f" with the values' leading axes or 1s; got {x.shape} for values of shape {shape}"
        )
    return x


def _zero_points(given: Any, values: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As int32, with the scales."""
    zeros = as_array(_NAME, "zero_points", given)
    if values.dtype.name not in _ZERO_POINT_RANGES:
        raise ValueError(f"{_NAME}: only integers have zero points; the values are {values.dtype}")
    if not jnp.issubdtype(zeros.dtype, jnp.integer):
        raise TypeError(f"{_NAME}: zero_points must be integers; got {zeros.dtype}")
    zeros = _with_rank("zero_points", zeros, values.shape)
    if any(x not in (1, y) for x, y in zip(zeros.shape[-2:], scales.shape[-2:], strict=True)):
        shapes = f"{zeros.shape} and {scales.shape}"
        raise ValueError(f"{_NAME}: zero_points must broadcast to the scales' shape; got {shapes}")
    (low, high), wide = _ZERO_POINT_RANGES[values.dtype.name], zeros.astype(np.float32)
    is_valid = (wide >= low) & (wide <= high)
    if not isinstance(is_valid, jax.core.Tracer) and not is_valid.all():
        raise ValueError(
            f"{_NAME}: the zero points of {values.dtype} must be in {low}..{high}; got"
            f" {int(wide.min())}..{int(wide.max())}"
        )
    scales = with_nan(scales, is_valid)
    return jnp.broadcast_to(jnp.clip(wide, low, high).astype(np.int32), scales.shape), scales


def from_values(values: Any, scales: Any, zero_points: Any, group_size: Any) -> Parts:
    values = as_array(_NAME, "values", values)
    if values.dtype.name not in _KINDS:
        raise TypeError(f"{_NAME}: values must be one of {list(_KINDS)}; got {values.dtype}")
    if values.ndim < 2:
        raise ValueError(f"{_NAME}: values must be [..., K, N]; got shape {values.shape}")
    scales = _with_rank("scales", as_scales(_NAME, scales), values.shape)
    kind, is_unsigned = _KINDS[values.dtype.name], values.dtype.name == "uint4"
    is_mx = (kind, SCALE_NAMES[scales.dtype]) == ("e2m1", "e8m0")
    if group_size is None and is_mx and scales.shape[-2] == count(values.shape[-2], SMALLEST_GROUP):
        group_size = SMALLEST_GROUP
    tile = tile_of(_NAME, values.shape, scales.shape, group_size)
    zeros = None
    if is_unsigned or zero_points is not None:
        zeros, scales = _zero_points(0 if zero_points is None else zero_points, values, scales)
        zeros = zeros.astype(np.uint8) if is_unsigned else codes_of(zeros, kind)
    if kind in ("e4m3", "e2m1"):
        values = frozen(values)
    codes = values.astype(np.uint8) if is_unsigned else codes_of(values, kind)
    return store(kind, tile, codes, scales, zeros, is_unsigned=is_unsigned)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def to_values(format: Format, k: int, n: int, *stored: jax.Array) -> Values:
    """In the stored order of rows. With act-order there is a scale for each row."""
    (kind, size, scale_dtype, _), columns = format.packing, format.columns_per_scale
    # A shard may start inside a block, where only a scale for each column is right.
    if columns == BLOCK_COLUMNS and n % columns and jax.sharding.get_abstract_mesh().manual_axes:
        columns = 1

    def as_given(x: jax.Array) -> jax.Array:
        x = x[..., : 1 if format.spans_k else count(k, size), : n : columns or n or 1]
        return repeat(x, None if format.spans_k else size, k, -2) if format.has_order else x

    def decoded(codes: jax.Array, dtype: str) -> jax.Array:
        if kind == "e4m3":
            return lax.bitcast_convert_type(codes, np.dtype(dtype))
        values = code_values(codes, kind)
        return (values + INT4_BIAS if format.is_unsigned else values).astype(dtype)

    codes, scales, *zeros = stored
    dtype = "uint4" if format.is_unsigned else _SIGNED[kind]
    return (
        decoded(unpack_codes(codes, kind)[..., :k, :n], dtype),
        lax.bitcast_convert_type(as_given(scales), SCALE_DTYPES[scale_dtype]),
        decoded(as_given(zeros[0]), "int8") if zeros else None,
    )
