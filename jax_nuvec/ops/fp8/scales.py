"""FP8 values and their scales in plain lax. A scale has the rank of its values."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.epilogue.rounding import rounded
from jax_nuvec.gemm.backends.cublaslt import BLOCK, Granularity, Shape, blocks_in
from jax_nuvec.ops.base.precision import FP8_DTYPES
from jax_nuvec.ops.dot.padding import padded

E4M3, E5M2 = FP8_DTYPES.values()
FORMATS = {dtype: name for name, dtype in FP8_DTYPES.items()}
# The smallest normal f32, whose reciprocal is finite.
_SMALLEST_SCALE = np.float32(2.0**-126)


def repeated(scale: jax.Array, axis: int, size: int) -> jax.Array:
    """A block's scale for each of its elements along the axis, unless one serves them all."""
    if scale.shape[axis] in (1, size):
        return scale
    return lax.slice_in_dim(jnp.repeat(scale, BLOCK, axis), 0, size, axis=axis)


def _for_elements(scale: jax.Array, shape: Shape) -> jax.Array:
    return repeated(repeated(scale, -2, shape[-2]), -1, shape[-1])


def largest_magnitudes(x: jax.Array, granularity: Granularity, separate_axes: int) -> jax.Array:
    """As the bits of f32s, among which NaN is largest: a maximum of floats may drop it.

    A tensor's does not span the first `separate_axes` axes.
    """
    sizes = lax.bitcast_convert_type(abs(x.astype(jnp.float32)), jnp.uint32)
    if granularity.spans_k:
        first = separate_axes if granularity.spans_rows else x.ndim - 1
        return sizes.max(tuple(range(first, x.ndim)), keepdims=True, initial=0)
    *leading, rows, k = x.shape
    down, height = (blocks_in(rows), BLOCK) if granularity.spans_rows else (rows, 1)
    whole = padded(sizes, down * height, blocks_in(k) * BLOCK)
    return whole.reshape(*leading, down, height, blocks_in(k), BLOCK).max((-3, -1))


def fitted_scale(largest_bits: jax.Array, dtype: np.dtype) -> jax.Array:
    fitted = lax.bitcast_convert_type(largest_bits, jnp.float32) * (
        1 / np.float32(jnp.finfo(dtype).max)
    )
    return jnp.where(fitted < _SMALLEST_SCALE, _SMALLEST_SCALE, fitted)


def quantized(x: jax.Array, scale: jax.Array, dtype: np.dtype) -> jax.Array:
    limit, x = float(jnp.finfo(dtype).max), x.astype(jnp.float32)
    factor = 1 / jnp.where(abs(scale) < _SMALLEST_SCALE, _SMALLEST_SCALE, scale)
    saturated = jnp.clip(x * _for_elements(factor, x.shape), -limit, limit)
    # Without the barrier XLA may drop a rounding that a widening follows.
    return lax.optimization_barrier(jnp.where(jnp.isinf(x), jnp.nan, saturated).astype(dtype))


def dequantized(values: jax.Array, scale: jax.Array) -> jax.Array:
    return rounded(values).astype(jnp.float32) * _for_elements(scale, values.shape)
