"""Dtypes and precisions: what a product is asked for, and what a kernel or lax makes of it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.epilogue.evaluation import widened
from jax_nuvec.epilogue.translation import FLOATS
from jax_nuvec.gemm.problem import Accuracy
from jax_nuvec.ops.base.settings import tf32_by_default

Precision = tuple[lax.Precision, lax.Precision] | lax.DotAlgorithm | lax.DotAlgorithmPreset

KERNEL_DTYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
DENSE_PRODUCT_DTYPES = KERNEL_DTYPES | {"complex64": "c64"}
JAX_DTYPES = {short: jnp.dtype(name) for name, short in DENSE_PRODUCT_DTYPES.items()}
FP8_DTYPES = {"e4m3": np.dtype(jnp.float8_e4m3fn), "e5m2": np.dtype(jnp.float8_e5m2)}

_Preset = lax.DotAlgorithmPreset
_PRESETS = {
    (_Preset.DEFAULT, "float32"): Accuracy.TF32,
    (_Preset.DEFAULT, "float16"): Accuracy.EXACT,
    (_Preset.DEFAULT, "bfloat16"): Accuracy.EXACT,
    (_Preset.TF32_TF32_F32, "float32"): Accuracy.TF32,
    (_Preset.TF32_TF32_F32_X3, "float32"): Accuracy.TF32X3,
    (_Preset.F16_F16_F32, "float16"): Accuracy.EXACT,
    (_Preset.BF16_BF16_F32, "bfloat16"): Accuracy.EXACT,
}
# These multiply 16-bit operands exactly, as our kernels do.
_WIDE_PRESETS = _Preset.F32_F32_F32, _Preset.TF32_TF32_F32, _Preset.TF32_TF32_F32_X3


def accumulator_dtype(*dtypes: np.dtype) -> np.dtype:
    """What a product of and to these types is summed in: floats in at least f32."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*map(widened, dtypes))


def _common_dtype(a: np.dtype, b: np.dtype, result: np.dtype) -> np.dtype:
    """Inexact types meet in one that holds both. With an integer, lax converts to the result's."""
    if not (jnp.issubdtype(a, jnp.inexact) and jnp.issubdtype(b, jnp.inexact)):
        return result
    narrow, wide = sorted((a, b), key=lambda dtype: dtype.itemsize)
    return wide if narrow.itemsize < wide.itemsize <= 4 else accumulator_dtype(a, b)


def in_common_dtype(a: jax.Array, b: jax.Array, result: np.dtype) -> tuple[jax.Array, jax.Array]:
    if a.dtype == b.dtype:
        return a, b
    dtype = _common_dtype(a.dtype, b.dtype, result)
    return lax.convert_element_type(a, dtype), lax.convert_element_type(b, dtype)


def in_product_dtypes(a: jax.Array, b: jax.Array, result: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The same, except for what kernels may read as it is: two floats, or real by complex."""
    dtypes = {a.dtype, b.dtype}
    if dtypes <= set(FLOATS):
        return a, b
    if np.dtype(np.complex64) in dtypes and not dtypes.isdisjoint(FLOATS):
        return a.astype(widened(a.dtype)), b.astype(widened(b.dtype))
    return in_common_dtype(a, b, result)


def factor_dtype(a: np.dtype, b: np.dtype) -> np.dtype:
    """For a product's operands, the dtype to which its precision applies."""
    return a if a == b else np.dtype(np.float32)


def _part_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype == np.complex64 else dtype


@functools.cache
def _canonical(precision: Any) -> Precision:
    """Lets lax read the argument, so that the same spellings pass and fail."""
    vector = jax.ShapeDtypeStruct((1,), np.float32)
    traced = jax.make_jaxpr(functools.partial(lax.dot, precision=precision))(vector, vector)
    return traced.eqns[-1].params["precision"]


def resolve_precision(precision: lax.PrecisionLike, *operands: np.dtype) -> Precision:
    """True f32 is the default unless an operand has 16 bits. Gradients keep the same precision."""
    is_narrow = set(operands) <= set(FLOATS) and any(x.itemsize == 2 for x in operands)
    default = lax.Precision.DEFAULT if is_narrow or tf32_by_default() else lax.Precision.HIGHEST
    if precision is None:
        precision = jax.config.jax_default_matmul_precision or default
    spelling = tuple(precision) if isinstance(precision, list) else precision
    try:
        return _canonical(spelling)
    except TypeError:
        complaint = f"precision must be one that lax.dot_general takes; got {precision!r}"
        raise ValueError(complaint) from None


def setting_for(precision: lax.PrecisionLike) -> str:
    """The value of `jax.default_matmul_precision` that gives products this precision."""
    resolved = resolve_precision(precision)
    if isinstance(resolved, lax.DotAlgorithm):
        raise ValueError(
            "a default precision must be a name, a lax.Precision or a lax.DotAlgorithmPreset, as"
            f" for jax.default_matmul_precision; got {precision!r}"
        )
    if isinstance(resolved, tuple):
        return max(resolved, key=lambda side: side.value).name.lower()
    return "default" if resolved is lax.DotAlgorithmPreset.DEFAULT else resolved.name


def accuracy_of(precision: Precision, operand_dtype: np.dtype) -> Accuracy | None:
    """None for an algorithm that only XLA has."""
    is_narrow = operand_dtype in (jnp.float16, jnp.bfloat16)
    if isinstance(precision, lax.DotAlgorithm):
        return None
    if isinstance(precision, tuple):
        return Accuracy.EXACT if is_narrow or lax.Precision.HIGHEST in precision else Accuracy.TF32
    if precision is _Preset.F32_F32_F32 or (is_narrow and precision in _WIDE_PRESETS):
        return Accuracy.EXACT
    return _PRESETS.get((precision, _part_dtype(operand_dtype).name))


def precision_for_lax(precision: Precision, operand_dtype: np.dtype) -> lax.PrecisionLike:
    """Not every platform has the presets that we stand in for, and all have these two."""
    if isinstance(precision, tuple) and not jnp.issubdtype(operand_dtype, jnp.inexact):
        return lax.Precision.DEFAULT
    operand_dtype = _part_dtype(operand_dtype)
    accuracy = accuracy_of(precision, operand_dtype)
    if accuracy is None or operand_dtype not in FLOATS:
        return precision
    is_true_f32 = operand_dtype == jnp.float32 and accuracy is not Accuracy.TF32
    return lax.Precision.HIGHEST if is_true_f32 else lax.Precision.DEFAULT


def why_no_accuracy(precision: Precision, operand_dtype: np.dtype) -> str | None:
    if accuracy_of(precision, operand_dtype) is None:
        return f"no kernel multiplies {operand_dtype} with precision {precision}"
    return None
