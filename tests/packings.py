"""Random quantised weights, packed in NumPy as docs/quantized.md says."""

import jax.numpy as jnp
import numpy as np

from jax_nuvec.gemm.packing import Packing

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_SCALES = {"e8m0": jnp.float8_e8m0fnu, "f16": np.float16, "bf16": jnp.bfloat16, "f32": np.float32}


def draw_packing(dice):
    codes = dice.choice(["int4", "int4", "int8", "e2m1", "e4m3"])
    if codes == "e2m1":
        return Packing(codes, 32, "e8m0", False)
    if codes == "e4m3":
        return Packing(codes, 128, "f32", False)
    scales = dice.choice(["bf16", "f16", "f32"])
    return Packing(codes, dice.choice([32, 64, 128]), scales, dice.choice([False, True]))


def value_of(codes, kind):
    if kind == "e2m1":
        return E2M1[codes]
    dtype = {"int4": np.uint8, "int8": np.int8, "e4m3": jnp.float8_e4m3fn}[kind]
    return codes.view(dtype).astype(np.float64) - 8 * (kind == "int4")


def pack(codes, kind):
    *leading, k, n = codes.shape
    blocks = codes.reshape(*leading, k // 128, 128, n).swapaxes(-1, -2)
    if kind in ("int4", "e2m1"):
        lane, word, nibble = np.indices((4, 4, 8)).reshape(3, -1)
        nibbles = blocks[..., 32 * word + 8 * (nibble % 4) + 2 * lane + nibble // 4]
        blocks = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    return np.ascontiguousarray(blocks).reshape(*leading, k // 128, -1)


def draw_weight(rng, packing, shape, *, codes=None):
    """Its stored arrays, and its values in float64."""
    (*leading, k, n), kind = shape, packing.codes
    padded = *leading, k + -k % 128, n + -n % 16
    of_groups = *leading, padded[-2] // packing.group_size, padded[-1]
    count = 16 if kind in ("int4", "e2m1") else 256
    if codes is None:
        codes = rng.integers(0, count, padded, np.uint8)
        codes[(codes & 0x7F == 0x7F) & (kind == "e4m3")] = 0
    largest = {"e4m3": 448, "int8": 128}.get(kind, 8)
    scales = (2 ** rng.uniform(-3, 1, of_groups) / largest).astype(_SCALES[packing.scale_dtype])
    stored = [pack(codes, kind), scales.view(f"uint{8 * scales.itemsize}")]
    values = value_of(codes, kind)
    if packing.has_zero_points:
        stored.append(rng.integers(0, min(count + 1, 256), of_groups).astype(np.uint8))
        values -= value_of(stored[-1], kind).repeat(packing.group_size, -2)
    values *= scales.astype(np.float64).repeat(packing.group_size, -2)
    return stored, values[..., :k, :n]
