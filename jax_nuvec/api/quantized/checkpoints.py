"""Reads the arrays of GPTQ, AWQ and MXFP4 checkpoints."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.api.arguments import as_array
from jax_nuvec.api.quantized.granularity import SMALLEST_GROUP, Tile, rows_per_scale
from jax_nuvec.api.quantized.placement import take_rows
from jax_nuvec.api.quantized.storing import Parts, bits_of, store, with_nan
from jax_nuvec.api.quantized.values import as_scales

# What a checkpoint has subtracted from its zero points.
_GPTQ_OFFSETS = {"gptq": 1, "gptq_v2": 0}
# For each of a word's eight columns, the nibble that holds it.
_AWQ_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7


def _as_bits(function: str, name: str, value: Any, *accepted: str) -> jax.Array:
    array = as_array(function, name, value)
    # JAX narrows NumPy's int64, and would lose half of each word.
    if (dtype := getattr(value, "dtype", array.dtype).name) not in accepted:
        raise TypeError(f"{function}: {name} must be {' or '.join(accepted)}; got {dtype}")
    return bits_of(array)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _fields(words: jax.Array, bits: int, places: tuple[int, ...] | None = None) -> jax.Array:
    """Unpacks the last axis into uint8, lowest bits first unless `places` gives their order."""
    places = places or tuple(range(8 * words.dtype.itemsize // bits))
    fields = jnp.stack([(words >> bits * i & 2**bits - 1).astype(np.uint8) for i in places], -1)
    return fields.reshape(*words.shape[:-1], words.shape[-1] * len(places))


def _read(function: str, qweight: Any, scales: Any, qzeros: Any) -> tuple[jax.Array, ...]:
    words = functools.partial(_as_bits, function)
    return (
        words("qweight", qweight, "int32", "uint32"),
        as_scales(function, scales),
        words("qzeros", qzeros, "int32", "uint32"),
    )


def _are_stacked_alike(qweight: jax.Array, scales: jax.Array, qzeros: jax.Array) -> bool:
    return (
        qweight.ndim == scales.ndim >= 2
        and qweight.shape[:-2] == scales.shape[:-2]
        and qzeros.shape[:-1] == scales.shape[:-1]
    )


def _misfit(function: str, accepted: str, **arrays: jax.Array) -> ValueError:
    shapes = ", ".join(f"{name} {x.shape}" for name, x in arrays.items())
    return ValueError(f"{function}: accepted are {accepted}; got {shapes}")


def _act_order(
    function: str, g_idx: Any, shape: tuple[int, ...], scales: jax.Array, group_size: Any
) -> tuple[int | None, jax.Array | None, jax.Array]:
    """The group size, the order that sorts the rows by group unless they are, and the scales."""
    (*leading, k, _), groups = shape, scales.shape[-2]
    # A constant stays known under jit.
    with jax.ensure_compile_time_eval():
        indices = as_array(function, "g_idx", g_idx)
    if not jnp.issubdtype(indices.dtype, jnp.integer) or indices.shape != (*leading, k):
        wanted, found = f"integers of shape {(*leading, k)}", f"{indices.dtype}{indices.shape}"
        raise ValueError(f"{function}: g_idx must be {wanted}; got {found}")
    if isinstance(indices, jax.core.Tracer):
        rows = rows_per_scale(function, k, groups, group_size)
        expected = np.broadcast_to(np.arange(k) // (rows or k), indices.shape)
        is_valid = (jnp.sort(indices) == expected).all(-1)[..., None, None]
        return rows, jnp.argsort(indices).astype(np.int32), with_nan(scales, is_valid)
    known = np.asarray(indices)
    first = int((known == 0).sum(-1).max(initial=0))
    if group_size is None and groups > 1 and first and first % SMALLEST_GROUP == 0:
        group_size = first
    rows = rows_per_scale(function, k, groups, group_size)
    expected = np.arange(k) // (rows or k)
    if (np.sort(known) != expected).any():
        raise ValueError(
            f"{function}: g_idx must give {rows or k} rows to each group in 0..{groups - 1}, or"
            " fewer to the last"
        )
    order = jnp.asarray(np.argsort(known, kind="stable"), np.int32)
    return rows, None if (known == expected).all() else order, scales


def from_gptq(
    qweight: Any, scales: Any, qzeros: Any, g_idx: Any, checkpoint_format: str, group_size: Any
) -> Parts:
    function = "QuantizedWeight.from_gptq"
    if checkpoint_format not in tuple(_GPTQ_OFFSETS):
        raise ValueError(
            f"{function}: checkpoint_format must be 'gptq', whose zero points are stored less 1, or"
            f" 'gptq_v2'; got {checkpoint_format!r}"
        )
    qweight, scales, qzeros = _read(function, qweight, scales, qzeros)
    fits = _are_stacked_alike(qweight, scales, qzeros) and qweight.shape[-1] == scales.shape[-1]
    bits = next((x for x in (4, 8) if fits and 32 * qzeros.shape[-1] == x * scales.shape[-1]), 0)
    if not bits:
        accepted = (
            "4 or 8 bits, with qweight [..., K × bits / 32, N], scales [..., groups, N] and qzeros"
            " [..., groups, N × bits / 32]"
        )
        raise _misfit(function, accepted, qweight=qweight, scales=scales, qzeros=qzeros)
    codes, order = _fields(qweight.mT, bits).mT, None
    # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from the next field.
    ones = np.uint32(0xFFFFFFFF // (2**bits - 1))
    zeros = _fields(qzeros + ones * np.uint32(_GPTQ_OFFSETS[checkpoint_format]), bits)
    if g_idx is None:
        rows = rows_per_scale(function, codes.shape[-2], scales.shape[-2], group_size)
    else:
        rows, order, scales = _act_order(function, g_idx, codes.shape, scales, group_size)
    if order is not None:
        order = order[..., None]
        codes = take_rows(codes, order)
    if bits == 8:
        # Less 128 on both sides, in two's complement.
        codes, zeros = codes ^ 0x80, zeros ^ 0x80
    format, stored, _ = store(
        f"int{bits}", Tile(rows, 1), codes, scales, zeros, is_unsigned=bits == 4
    )
    return Parts(format._replace(has_order=order is not None), stored, order)


def from_awq(qweight: Any, scales: Any, qzeros: Any, group_size: Any) -> Parts:
    function = "QuantizedWeight.from_awq"
    qweight, scales, qzeros = _read(function, qweight, scales, qzeros)
    fits = _are_stacked_alike(qweight, scales, qzeros)
    if not (fits and 8 * qweight.shape[-1] == 8 * qzeros.shape[-1] == scales.shape[-1]):
        accepted = (
            "4 bits in the GEMM version, with qweight [..., K, N / 8], scales [..., groups, N] and"
            " qzeros [..., groups, N / 8]"
        )
        raise _misfit(function, accepted, qweight=qweight, scales=scales, qzeros=qzeros)
    rows = rows_per_scale(function, qweight.shape[-2], scales.shape[-2], group_size)
    codes, zeros = (_fields(x, 4, _AWQ_NIBBLES) for x in (qweight, qzeros))
    return store("int4", Tile(rows, 1), codes, scales, zeros, is_unsigned=True)


def from_mxfp4(blocks: Any, scales: Any) -> Parts:
    function = "QuantizedWeight.from_mxfp4"
    blocks = _as_bits(function, "blocks", blocks, "uint8")
    scales = _as_bits(function, "scales", scales, "uint8", "float8_e8m0fnu")
    if scales.ndim < 2 or blocks.shape != (*scales.shape, SMALLEST_GROUP // 2):
        accepted = "blocks [..., N, K / 32, 16] and scales [..., N, K / 32]"
        raise _misfit(function, accepted, blocks=blocks, scales=scales)
    codes = _fields(lax.collapse(blocks, blocks.ndim - 2), 4).mT
    factors = lax.bitcast_convert_type(scales.mT, jnp.float8_e8m0fnu)
    return store("e2m1", Tile(SMALLEST_GROUP, 1), codes, factors)
