"""The public products. Each checks its arguments, names its axes and binds the one primitive."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_nuvec.precision import resolve_precision
from jax_nuvec.primitives.contraction import Contraction
from jax_nuvec.primitives.parameters import Epilogue, Product, sum_dtype
from jax_nuvec.primitives.product import multiply
from jax_nuvec.settings import current_options

Sharding = NamedSharding | PartitionSpec | None


def _as_array(function: str, name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    if isinstance(value, np.ndarray | np.generic | numbers.Number):
        return jnp.asarray(value)
    raise TypeError(f"{function}: {name} must be an array; got {type(value).__name__}")


def _describe(
    contraction: Contraction,
    precision: lax.PrecisionLike,
    dtype: DTypeLike,
    out_sharding: Sharding,
    epilogue: Epilogue = Epilogue(),
) -> Product:
    if isinstance(out_sharding, PartitionSpec):
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty:
            raise ValueError(
                f"out_sharding={out_sharding} needs a mesh: call it under jax.set_mesh"
            )
        out_sharding = NamedSharding(mesh, out_sharding)
    elif not isinstance(out_sharding, NamedSharding | None):
        raise TypeError(f"out_sharding must be a NamedSharding or a spec; got {out_sharding!r}")
    return Product(
        contraction,
        resolve_precision(precision),
        jax.dtypes.canonicalize_dtype(dtype),
        out_sharding,
        epilogue,
        current_options(),
    )


def _align(function: str, a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array, Contraction]:
    """Applies matmul's rules: a leading axis that broadcasts is dropped, never repeated."""
    shapes = f"a has shape {a.shape} and b has shape {b.shape}"
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"{function} needs operands with at least one axis; {shapes}")
    if a.shape[-1] != b.shape[-min(2, b.ndim)]:
        axis = "second-to-last" if b.ndim > 1 else "only"
        raise TypeError(f"{function}: a's last axis must match b's {axis} axis; {shapes}")
    leading = max(a.ndim, b.ndim, 2) - 2
    m, n, k = leading, leading + 1, leading + 2
    a_axes = [*range(leading), m, k][-a.ndim :]
    b_axes = [*range(leading), k, n][-b.ndim :] if b.ndim > 1 else [k]
    a_sizes, b_sizes = (
        dict(zip(a_axes, a.shape, strict=True)),
        dict(zip(b_axes, b.shape, strict=True)),
    )
    for axis in range(leading):
        if axis in a_sizes and axis in b_sizes and a_sizes[axis] != b_sizes[axis]:
            if 1 not in (a_sizes[axis], b_sizes[axis]):
                raise ValueError(f"{function}: leading axes must be equal or of size 1; {shapes}")
            del (a_sizes if a_sizes[axis] == 1 else b_sizes)[axis]
    result = sorted({*a_sizes, *b_sizes} - {k})
    a, b = lax.reshape(a, tuple(a_sizes.values())), lax.reshape(b, tuple(b_sizes.values()))
    return a, b, Contraction(tuple(a_sizes), tuple(b_sizes), tuple(result))


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Sharding = None,
) -> jax.Array:
    """`jax.numpy.matmul`, except that f32 is true f32 unless `precision` asks for TF32."""
    return _scaled_product(
        "matmul", a, b, None, 1, 1, precision, preferred_element_type, out_sharding
    )


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Sharding = None,
) -> jax.Array:
    """`alpha * matmul(a, b) + beta * c` in one kernel, summed in f32 and rounded once.

    `c` broadcasts, and promotes the result as it would in `jax.numpy`. `alpha` and `beta` are
    scalars, may be traced, and do not promote. Where `beta` is 0, `c` is ignored, NaN or not.
    """
    return _scaled_product(
        "gemm", a, b, c, alpha, beta, precision, preferred_element_type, out_sharding
    )


def _is_constant(value: Any, constant: int) -> bool:
    return isinstance(value, numbers.Number) and value == constant


def _coefficient(name: str, value: ArrayLike, dtype: np.dtype) -> jax.Array:
    if isinstance(value, float) and value.is_integer() and jnp.issubdtype(dtype, jnp.integer):
        value = int(value)
    scalar = _as_array("gemm", name, value)
    if scalar.ndim:
        raise ValueError(f"gemm: {name} must be a scalar; got shape {scalar.shape}")
    for kind in jnp.complexfloating, jnp.inexact, jnp.number:
        if jnp.issubdtype(scalar.dtype, kind) and not jnp.issubdtype(dtype, kind):
            raise TypeError(f"gemm: {name} is {scalar.dtype} and cannot scale a sum of {dtype}")
    return scalar.astype(dtype)


def _scaled_product(
    function: str,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None,
    alpha: ArrayLike,
    beta: ArrayLike,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    out_sharding: Sharding,
) -> jax.Array:
    a, b, contraction = _align(function, _as_array(function, "a", a), _as_array(function, "b", b))
    c = None if c is None else _as_array(function, "c", c)
    dtype = jnp.result_type(a, b) if c is None else jnp.result_type(a, b, c)
    if preferred_element_type is not None:
        dtype = np.dtype(preferred_element_type)
    elif jax.typeof(a).weak_type != jax.typeof(b).weak_type:
        a, b = (x.astype(jnp.result_type(a, b)) for x in (a, b))

    shape = product_shape = contraction.result_shape(a.shape, b.shape)
    wide = sum_dtype(a.dtype, b.dtype, jax.dtypes.canonicalize_dtype(dtype))
    inputs = {} if _is_constant(alpha, 1) else {"alpha": _coefficient("alpha", alpha, wide)}
    if c is not None:
        try:
            shape = jnp.broadcast_shapes(shape, c.shape)
        except ValueError:
            complaint = f"c of shape {c.shape} does not broadcast with the product's {shape}"
            raise ValueError(f"gemm: {complaint}") from None
        if not _is_constant(beta, 0):
            inputs["c"] = c if jnp.issubdtype(c.dtype, jnp.floating) else c.astype(wide)
            if not _is_constant(beta, 1):
                inputs["beta"] = _coefficient("beta", beta, wide)

    epilogue = Epilogue(tuple(inputs))
    if shape == product_shape:
        product = _describe(contraction, precision, dtype, out_sharding, epilogue)
        result = multiply(product, a, b, *inputs.values())
    else:
        # c is larger than the product, which is computed once and not for each copy.
        total = multiply(_describe(contraction, precision, wide, None), a, b)
        result = jnp.broadcast_to(epilogue.apply(total, *inputs.values()), shape).astype(dtype)
        result = result if out_sharding is None else jax.reshard(result, out_sharding)
    return result if preferred_element_type is None else result.astype(result.dtype)


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Sharding = None,
) -> jax.Array:
    """`jax.lax.dot_general`, except that f32 is true f32 unless `precision` asks for TF32."""
    lhs, rhs = _as_array("dot_general", "lhs", lhs), _as_array("dot_general", "rhs", rhs)
    axes = tuple(
        tuple(tuple(np.atleast_1d(side).tolist()) for side in pair) for pair in dimension_numbers
    )
    dtype = _checked_by_lax(
        lhs.shape, lhs.dtype, rhs.shape, rhs.dtype, axes, preferred_element_type
    )
    contraction = Contraction.from_dimension_numbers(lhs.ndim, rhs.ndim, axes)
    return multiply(_describe(contraction, precision, dtype, out_sharding), lhs, rhs)


@functools.lru_cache(maxsize=1024)
def _checked_by_lax(
    lhs_shape: Sequence[int],
    lhs_dtype: np.dtype,
    rhs_shape: Sequence[int],
    rhs_dtype: np.dtype,
    axes: Any,
    preferred_element_type: DTypeLike | None,
) -> np.dtype:
    """The result's dtype."""
    lhs, rhs = (
        jax.ShapeDtypeStruct(lhs_shape, lhs_dtype),
        jax.ShapeDtypeStruct(rhs_shape, rhs_dtype),
    )
    try:
        product = jax.eval_shape(
            lambda x, y: lax.dot_general(x, y, axes, None, preferred_element_type), lhs, rhs
        )
    except TypeError as error:
        given = (
            f"lhs has shape {lhs_shape}, rhs has shape {rhs_shape} and dimension_numbers is {axes}"
        )
        raise TypeError(f"{error} ({given})") from None
    return product.dtype


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: None = None,
    optimize: str | bool | list[tuple[int, ...]] = "auto",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Sharding = None,
) -> jax.Array:
    """`jax.numpy.einsum`, except that f32 is true f32 unless `precision` asks for TF32."""
    return jnp.einsum(
        subscripts,
        *operands,
        out=out,
        optimize=optimize,
        precision=resolve_precision(precision),
        preferred_element_type=preferred_element_type,
        _dot_general=dot_general,
        out_sharding=out_sharding,
    )
