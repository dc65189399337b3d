"""The packed layout in plain lax. Every stored array has the weight's rank, and N last.

Codes are [..., blocks of K, N × column bytes], and scales and zero points [..., groups, N]. All are
unsigned integers, so that `np.save` keeps them and no optimiser or cast takes them for numbers.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.gemm.packing import BLOCK_DEPTH, CODE_BITS, Packing

SCALE_DTYPES = {
    "e8m0": np.dtype(jnp.float8_e8m0fnu),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(jnp.bfloat16),
    "f32": np.dtype(np.float32),
}
INT4_BIAS = 8
"""The zero point of int4 codes that have none."""

# A block's K is 32 word + 8 pair + 2 lane + half, and its nibbles lie as lane, word, half, pair.
# So 16 bytes are a lane's operands for the tensor cores, and one mask takes a pair from a word.
_K_AXES, _NIBBLE_AXES = (4, 4, 4, 2), (4, 4, 2, 4)
_TO_NIBBLES, _TO_K = (0, 3, 1, 4, 2), (0, 2, 4, 1, 3)


def pack_codes(codes: jax.Array, kind: str) -> jax.Array:
    """From padded uint8 [..., K, N]: the bits of int8, e4m3 or e2m1, or a uint4."""
    *leading, k, n = codes.shape
    columns = codes.reshape(*leading, k // BLOCK_DEPTH, BLOCK_DEPTH, n).mT
    if CODE_BITS[kind] == 4:
        nibbles = columns.reshape(-1, *_K_AXES).transpose(_TO_NIBBLES).reshape(-1, 2)
        columns = nibbles[:, 0] | nibbles[:, 1] << 4
    return columns.reshape(*leading, k // BLOCK_DEPTH, n * BLOCK_DEPTH * CODE_BITS[kind] // 8)


def unpack_codes(packed: jax.Array, kind: str) -> jax.Array:
    """Undoes `pack_codes`."""
    *leading, blocks, width = packed.shape
    n = width * 8 // (BLOCK_DEPTH * CODE_BITS[kind])
    if CODE_BITS[kind] == 4:
        nibbles = jnp.stack([packed & 15, packed >> 4], -1)
        nibbles = nibbles.reshape(*leading, blocks, n, *_NIBBLE_AXES)
        outer = nibbles.ndim - len(_TO_K)
        packed = nibbles.transpose(*range(outer), *(outer + x for x in _TO_K))
    columns = packed.reshape(*leading, blocks, n, BLOCK_DEPTH)
    return columns.mT.reshape(*leading, blocks * BLOCK_DEPTH, n)


def code_values(codes: jax.Array, kind: str) -> jax.Array:
    """In f32. Zero points are stored as codes are, and an int4's may be 16."""
    if kind == "int4":
        return codes.astype(jnp.float32) - INT4_BIAS
    if kind == "e2m1":
        # These are the bits of an e4m3 that is 64 times smaller.
        return 64 * code_values((codes & 8) << 4 | (codes & 7) << 2, "e4m3")
    dtype = jnp.int8 if kind == "int8" else jnp.float8_e4m3fn
    return lax.bitcast_convert_type(codes, dtype).astype(jnp.float32)


def dequantized(
    packing: Packing, packed: jax.Array, scales: jax.Array, zero_points: jax.Array | None = None
) -> jax.Array:
    """Padded [..., K, N], in f32."""
    values = code_values(unpack_codes(packed, packing.codes), packing.codes)
    groups = values.reshape(*scales.shape[:-1], packing.group_size, scales.shape[-1])
    if zero_points is not None:
        groups -= code_values(zero_points, packing.codes)[..., None, :]
    factors = lax.bitcast_convert_type(scales, SCALE_DTYPES[packing.scale_dtype])
    return (groups * factors.astype(jnp.float32)[..., None, :]).reshape(values.shape)
