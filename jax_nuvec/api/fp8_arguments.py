"""Reads the arguments of the FP8 functions."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_nuvec.api.arguments import as_array
from jax_nuvec.epilogue.translation import FLOATS
from jax_nuvec.gemm.backends.cublaslt import Granularity, Shape
from jax_nuvec.ops.base.settings import Options, current_options
from jax_nuvec.ops.fp8.recipes import Recipe, recipe_named
from jax_nuvec.ops.fp8.scales import FORMATS

_PRODUCT = "fp8.scaled_matmul"
_FLOAT_NAMES = "float16, bfloat16 or float32"


def floats(function: str, name: str, value: Any) -> jax.Array:
    x = as_array(function, name, value)
    if x.dtype not in FLOATS:
        raise TypeError(f"{function}: {name} must be {_FLOAT_NAMES}; got {x.dtype}")
    return x


def dtype(function: str, name: str, given: Any) -> np.dtype:
    # NumPy would take None for float64.
    if given is not None:
        with contextlib.suppress(TypeError):
            return np.dtype(given)
    raise TypeError(f"{function}: {name} must be a dtype; got {given!r}")


def result_dtype(function: str, given: DTypeLike) -> np.dtype:
    if (read := dtype(function, "preferred_element_type", given)) not in FLOATS:
        raise TypeError(f"{function}: preferred_element_type must be {_FLOAT_NAMES}; got {read}")
    return read


def recipe_for(function: str, name: Any, factors: Mapping[str, Any], result: np.dtype) -> Recipe:
    """For a function that is given `fp8`."""
    recipe = recipe_named(function, "fp8", name, current_options())
    for argument, x in factors.items():
        floats(function, f"with fp8, {argument}", x)
    result_dtype(function, result)
    return recipe


def noting_precision(options: Options, precision: Any) -> Options:
    return options if precision is None else options.noting("precision is not honoured")


def stored_dtype(function: str, name: str, given: DTypeLike) -> np.dtype:
    if (read := dtype(function, name, given)) not in FORMATS:
        raise TypeError(f"{function}: {name} must be {' or '.join(map(str, FORMATS))}; got {read}")
    return read


def stored(function: str, name: str, value: Any) -> jax.Array:
    x = as_array(function, name, value)
    stored_dtype(function, name, x.dtype)
    return x


def granularity(given: Any) -> Granularity:
    try:
        return Granularity(tuple(given) if isinstance(given, list) else given)
    except ValueError:
        known = ", ".join(repr(x.value) for x in Granularity)
        raise ValueError(
            f"fp8.quantize: granularity must be one of {known}; got {given!r}"
        ) from None


def refuse_batch_invariance(options: Options) -> None:
    if options.batch_invariant:
        raise ValueError(
            "fp8.quantize: with granularity='tensor' every row has a say in the scale, so it cannot"
            " go with batch_invariant=True. Use 'row' or (1, 128), or give a scale."
        )


def scale_shape(shape: Shape, covered: Granularity) -> Shape:
    if covered is Granularity.TENSOR or not shape:
        return ()
    *_, rows, k = 1, *shape
    return (*shape[:-2], *covered.scale_shape(rows, k))[-len(shape) :]


def _broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(size in (1, whole) for size, whole in pairs)


def _real(function: str, name: str, value: Any) -> jax.Array:
    x = as_array(function, name, value)
    if not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise TypeError(f"{function}: {name} must hold real numbers; got {x.dtype}")
    return x if x.dtype in FLOATS else x.astype(jnp.float32)


def scale(function: str, name: str, value: Any, values: jax.Array) -> jax.Array:
    x = _real(function, name, value)
    shapes = {covered: scale_shape(values.shape, covered) for covered in Granularity}
    # A vector would broadcast along K, which is seldom what its sender has in mind.
    is_ambiguous = x.ndim == 1 < values.ndim and x.shape != (1,)
    if is_ambiguous or not any(_broadcasts(x.shape, shape) for shape in shapes.values()):
        accepted = ", ".join(f"{shape} for {covered.value!r}" for covered, shape in shapes.items())
        raise ValueError(
            f"{function}: {name} has shape {x.shape}, which fits no granularity of values of shape"
            f" {values.shape}. Accepted are {accepted}; axes of size 1 broadcast."
        )
    return x.astype(jnp.float32)


def given_scale(value: Any, x: jax.Array, covered: Granularity) -> jax.Array:
    """Under the default granularity, the scale's own shape says what it covers."""
    given, shape = scale("fp8.quantize", "scale", value, x), scale_shape(x.shape, covered)
    if covered is not Granularity.TENSOR and not _broadcasts(given.shape, shape):
        raise ValueError(
            f"fp8.quantize: scale has shape {given.shape}, and granularity={covered.value!r} needs"
            f" {shape}"
        )
    return given


def require_matching(a: jax.Array, b: jax.Array) -> None:
    shapes = f"a has shape {a.shape} and b has shape {b.shape}"
    if min(a.ndim, b.ndim) < 2:
        raise ValueError(f"{_PRODUCT} needs operands with at least two axes; {shapes}")
    if a.shape[-1] != b.shape[-1]:
        raise TypeError(f"{_PRODUCT}: K is the last axis of both a and b, and must match; {shapes}")
    try:
        jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"{_PRODUCT}: leading axes must be equal or of size 1; {shapes}") from None


def addend(value: Any, shape: Shape) -> jax.Array:
    c = _real(_PRODUCT, "c", value)
    if not _broadcasts(c.shape, shape):
        raise ValueError(
            f"{_PRODUCT}: c has shape {c.shape}, which does not broadcast to the result's, {shape}"
        )
    return c


def factor(name: str, value: Any) -> float | jax.Array:
    """A plain number stays one, and costs no operand."""
    if isinstance(value, int | float | np.integer | np.floating):
        return float(value)
    x = _real(_PRODUCT, name, value)
    if x.ndim:
        raise ValueError(f"{_PRODUCT}: {name} must be a scalar; got shape {x.shape}")
    return x.astype(jnp.float32)
