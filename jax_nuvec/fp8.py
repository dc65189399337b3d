"""FP8 products: for training, which quantise as they go, and for values that are stored in FP8."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_nuvec.api import fp8_arguments as read
from jax_nuvec.api import products
from jax_nuvec.api.arguments import Sharding, align
from jax_nuvec.api.eager.caching import cached
from jax_nuvec.gemm.backends.cublaslt import Granularity
from jax_nuvec.ops.base.contraction import Contraction
from jax_nuvec.ops.base.primitive import types_of
from jax_nuvec.ops.base.settings import current_options
from jax_nuvec.ops.fp8 import scales
from jax_nuvec.ops.fp8.base import refuse_derivative, shaped_like
from jax_nuvec.ops.fp8.dense import multiply_in_fp8
from jax_nuvec.ops.fp8.layer import Arguments
from jax_nuvec.ops.fp8.quantize.primitive import quantize_copies
from jax_nuvec.ops.fp8.quantize.reference import Quantization
from jax_nuvec.ops.fp8.recipes import recipe_named
from jax_nuvec.ops.fp8.scaled.primitive import multiply_scaled, with_rank
from jax_nuvec.ops.fp8.scaled.reference import ScaledProduct
from jax_nuvec.ops.sharding.automatic_axes import on_whole_sums

__all__ = ["dequantize", "dot_general", "matmul", "quantize", "scaled_matmul"]


def _contract(
    function: str,
    x: jax.Array,
    w: jax.Array,
    contraction: Contraction,
    like: Any,
    recipe: str,
    precision: lax.PrecisionLike,
) -> jax.Array:
    read.result_dtype(function, like.dtype)
    options = read.noting_precision(current_options(), precision)
    roles = recipe_named(function, "recipe", recipe, options)
    return multiply_in_fp8(Arguments(x, [w]), contraction, roles, [like], options)[0]


@cached()
def matmul(
    x: ArrayLike,
    w: ArrayLike,
    *,
    recipe: str = "tensor",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Sharding = None,
) -> jax.Array:
    """`jax.numpy.matmul` in FP8, as are the two products of its gradient.

    Scales come from the current values: one for each "tensor", "row" or "block", as `recipe` says.
    The backward pass keeps FP8 copies of `x` and `w`. Forward mode multiplies tangents by those,
    without FP8. There are no second derivatives, and `precision` has no effect.
    """
    x, w = read.floats("fp8.matmul", "x", x), read.floats("fp8.matmul", "w", w)
    *aligned, contraction = align("fp8.matmul", x, w, ("x", "w"))
    keywords = {"preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
    (like,) = types_of(products.matmul, x, w, precision=precision, **keywords)
    return _contract("fp8.matmul", aligned[0], aligned[1], contraction, like, recipe, precision)


@cached()
def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Sharding = None,
    reduction_order: None = None,
    recipe: str = "tensor",
) -> jax.Array:
    """`fp8.matmul` with the signature of `jax.lax.dot_general`."""
    x, w = read.floats("fp8.dot_general", "lhs", lhs), read.floats("fp8.dot_general", "rhs", rhs)
    (like,) = types_of(
        products.dot_general,
        x,
        w,
        dimension_numbers=dimension_numbers,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
        reduction_order=reduction_order,
    )
    axes = products.read_dimension_numbers(dimension_numbers)
    contraction = Contraction.from_dimension_numbers(x.ndim, w.ndim, axes)
    return _contract("fp8.dot_general", x, w, contraction, like, recipe, precision)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_given_scale(dtype: np.dtype, x: jax.Array, scale: jax.Array) -> jax.Array:
    """Element-wise, so XLA can fuse it into whatever makes x."""
    matrices = jnp.atleast_2d(x)
    return scales.quantized(matrices, with_rank(scale, matrices.ndim), dtype).reshape(x.shape)


_with_given_scale.defjvp(refuse_derivative)


@cached()
def quantize(
    x: ArrayLike,
    granularity: str | tuple[int, int] = "tensor",
    *,
    dtype: DTypeLike = jnp.float8_e4m3fn,
    scale: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """FP8 values and f32 scales whose product is about `x`. The last axis is a product's K.

    There is a scale for the whole "tensor", for each "row", or for each (1, 128) or (128, 128)
    block, and it takes the largest magnitude there to the largest of `dtype`. A given `scale` is
    used in its place, and values beyond its reach saturate.
    """
    x, covered = read.floats("fp8.quantize", "x", x), read.granularity(granularity)
    how = Quantization(
        covered, read.stored_dtype("fp8.quantize", "dtype", dtype), current_options()
    )
    if scale is not None:
        scale = read.given_scale(scale, x, covered)
        rounding = functools.partial(_with_given_scale, how.dtype)
        return on_whole_sums(rounding, jax.typeof(x), x, scale), scale
    if covered is Granularity.TENSOR:
        read.refuse_batch_invariance(how.options)
    shape = read.scale_shape(x.shape, covered)

    def fit(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        # `jnp.atleast_2d` is a jit, which would hide this pass from the product that makes x.
        values, scale = quantize_copies(with_rank(x, max(x.ndim, 2)), how)[False]
        return values.reshape(x.shape), scale.reshape(shape)

    return on_whole_sums(fit, (jax.typeof(x), shaped_like(x, shape)), x)


@cached()
def dequantize(values: ArrayLike, scale: ArrayLike, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Each of `values` times its scale, rounded from f32 to `dtype`."""
    values = read.stored("fp8.dequantize", "values", values)
    scale = read.scale("fp8.dequantize", "scale", scale, values)
    dtype = read.dtype("fp8.dequantize", "dtype", dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"fp8.dequantize: dtype must be a floating-point type; got {dtype}")

    def restore(values: jax.Array, scale: jax.Array) -> jax.Array:
        matrices = jnp.atleast_2d(values)
        real = scales.dequantized(matrices, with_rank(scale, matrices.ndim))
        return real.reshape(values.shape).astype(dtype)

    return on_whole_sums(restore, jax.typeof(values), values, scale)


@cached(is_static=lambda keyword, _: keyword in ("alpha", "beta", "fast_accumulate"))
def scaled_matmul(
    a: ArrayLike,
    b: ArrayLike,
    a_scale: ArrayLike,
    b_scale: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    preferred_element_type: DTypeLike = jnp.bfloat16,
    out_sharding: Sharding = None,
    fast_accumulate: bool = False,
) -> jax.Array:
    """`alpha * dequantize(a, a_scale) @ dequantize(b, b_scale).mT + beta * c`, on FP8 hardware.

    K is the last axis of both operands, and leading axes broadcast. `c` broadcasts to the result,
    and is ignored where `beta` is 0. `fast_accumulate` lets the tensor cores keep a whole sum,
    which is a little faster and much less accurate; it has no effect with block scales.
    """
    name = "fp8.scaled_matmul"
    a, b = read.stored(name, "a", a), read.stored(name, "b", b)
    read.require_matching(a, b)
    a_scale = read.scale(name, "a_scale", a_scale, a)
    b_scale = read.scale(name, "b_scale", b_scale, b)
    in_f32: Any = {"preferred_element_type": jnp.float32, "out_sharding": out_sharding}
    (like,) = types_of(lambda a, b: products.matmul(a, b.mT, **in_f32), a, b)
    addend = [] if c is None else [read.addend(c, like.shape)]
    factors = {"alpha": read.factor("alpha", alpha), "beta": read.factor("beta", beta)}
    fixed: dict[str, Any] = {key: x for key, x in factors.items() if isinstance(x, numbers.Real)}
    if "alpha" not in fixed:
        a_scale = a_scale * factors["alpha"]
    if fixed.get("beta") == 0:
        addend = []
    elif addend and "beta" not in fixed:
        addend.append(jnp.asarray(factors["beta"]))
    product = ScaledProduct(
        read.result_dtype(name, preferred_element_type),
        current_options(),
        fast_accumulate=bool(fast_accumulate),
        **fixed,
    )
    multiply = functools.partial(multiply_scaled, product)
    return on_whole_sums(multiply, like, a, b, a_scale, b_scale, *addend)
