"""The public products. Each checks its arguments, names its axes and binds the one primitive."""

import functools
import numbers
import operator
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
from jax_nuvec.settings import current_options, options

Sharding = NamedSharding | PartitionSpec | None
_OUTER = ((), ()), ((), ())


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
    inputs: tuple[str, ...] = (),
    weak_type: bool = False,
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
        Epilogue(inputs),
        current_options(),
        weak_type,
    )


def _align(function: str, a: ArrayLike, b: ArrayLike) -> tuple[jax.Array, jax.Array, Contraction]:
    """Applies matmul's rules: a leading axis that broadcasts is dropped, never repeated."""
    a, b = _as_array(function, "a", a), _as_array(function, "b", b)
    shapes = f"a has shape {a.shape} and b has shape {b.shape}"
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"{function} needs operands with at least one axis; {shapes}")
    if a.shape[-1] != b.shape[-min(2, b.ndim)]:
        which = "second-to-last" if b.ndim > 1 else "only"
        raise TypeError(f"{function}: a's last axis must match b's {which} axis; {shapes}")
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


@functools.lru_cache(maxsize=1024)
def _type_in_lax(
    lhs: jax.ShapeDtypeStruct,
    rhs: jax.ShapeDtypeStruct,
    axes: lax.DotDimensionNumbers,
    preferred_element_type: np.dtype | None,
) -> jax.ShapeDtypeStruct:
    """Raises where lax would."""
    return jax.eval_shape(
        lambda x, y: lax.dot_general(x, y, axes, None, preferred_element_type), lhs, rhs
    )


def _promote(
    preferred_element_type: DTypeLike | None, a: jax.Array, b: jax.Array, *addends: jax.Array
) -> tuple[jax.Array, jax.Array, np.dtype, bool]:
    """Applies jax.numpy's promotion. Returns the operands, the result's dtype and if it is weak."""
    if preferred_element_type is not None:
        scalars = (jax.ShapeDtypeStruct((), x.dtype) for x in (a, b))
        return a, b, _type_in_lax(*scalars, _OUTER, np.dtype(preferred_element_type)).dtype, False
    dtype, weak_type = jax.dtypes.result_type(a, b, *addends, return_weak_type_flag=True)
    if jax.typeof(a).weak_type != jax.typeof(b).weak_type:
        a, b = (x.astype(jnp.result_type(a, b)) for x in (a, b))
    return a, b, dtype, weak_type


def _contract(
    contraction: Contraction,
    a: jax.Array,
    b: jax.Array,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    out_sharding: Sharding,
) -> jax.Array:
    a, b, dtype, weak_type = _promote(preferred_element_type, a, b)
    product = _describe(contraction, precision, dtype, out_sharding, weak_type=weak_type)
    return multiply(product, a, b)


def _refuse_order(namesake: str, reduction_order: Any) -> None:
    if reduction_order is not None:
        raise NotImplementedError(
            "reduction_order must be None, since a kernel's plan sets the order of its sum; got"
            f" {reduction_order!r}. Use {namesake}, or options(batch_invariant=True)."
        )


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Sharding = None,
    reduction_order: None = None,
) -> jax.Array:
    """`jax.numpy.matmul`, except that f32 is true f32 unless `precision` asks for TF32."""
    _refuse_order("jax.numpy.matmul", reduction_order)
    a, b, contraction = _align("matmul", a, b)
    return _contract(contraction, a, b, precision, preferred_element_type, out_sharding)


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


def _epilogue_inputs(
    wide: np.dtype, alpha: ArrayLike, beta: ArrayLike, c: jax.Array | None = None
) -> dict[str, jax.Array]:
    """Without those that constants make needless. `wide` is the sum's dtype."""
    inputs = {
        name: _coefficient(name, value, wide)
        for name, value in {"alpha": alpha, "beta": beta}.items()
        if not _is_constant(value, 1)
    }
    if c is None or _is_constant(beta, 0):
        inputs.pop("beta", None)
        return inputs
    # A kernel widens narrower floats as it reads them.
    return {**inputs, "c": c if c.dtype in (jnp.float16, jnp.bfloat16) else c.astype(wide)}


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
    a, b, contraction = _align("gemm", a, b)
    addends = [] if c is None else [_as_array("gemm", "c", c)]
    a, b, dtype, weak_type = _promote(preferred_element_type, a, b, *addends)
    wide = sum_dtype(a.dtype, b.dtype, dtype)
    inputs = _epilogue_inputs(wide, alpha, beta, *addends)
    epilogue = Epilogue(tuple(inputs))

    product_shape = contraction.result_shape(a.shape, b.shape)
    try:
        shape = jnp.broadcast_shapes(product_shape, *(x.shape for x in addends))
    except ValueError:
        shapes = f"c of shape {addends[0].shape} does not broadcast with the product's"
        raise ValueError(f"gemm: {shapes} {product_shape}") from None
    if shape == product_shape:
        product = _describe(contraction, precision, dtype, out_sharding, epilogue.inputs, weak_type)
        return multiply(product, a, b, *inputs.values())
    # c is larger than the product, which is computed once and not for each copy.
    total = multiply(_describe(contraction, precision, wide, None), a, b)
    result = jnp.broadcast_to(epilogue.apply(total, *inputs.values()), shape).astype(dtype)
    return result if out_sharding is None else jax.reshard(result, out_sharding)


def _read_dimension_numbers(given: Any) -> lax.DotDimensionNumbers:
    def axes(side: Any) -> tuple[int, ...]:
        return tuple(map(operator.index, np.atleast_1d(side)))

    try:
        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = given
        return (axes(lhs_summed), axes(rhs_summed)), (axes(lhs_batch), axes(rhs_batch))
    except (TypeError, ValueError):
        raise TypeError(
            "dot_general: dimension_numbers must be ((lhs_contracting, rhs_contracting),"
            f" (lhs_batch, rhs_batch)), each a sequence of axes; got {given!r}"
        ) from None


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Sharding = None,
    reduction_order: None = None,
) -> jax.Array:
    """`jax.lax.dot_general`, except that f32 is true f32 unless `precision` asks for TF32."""
    _refuse_order("jax.lax.dot_general", reduction_order)
    lhs, rhs = _as_array("dot_general", "lhs", lhs), _as_array("dot_general", "rhs", rhs)
    axes = _read_dimension_numbers(dimension_numbers)
    preferred = None if preferred_element_type is None else np.dtype(preferred_element_type)
    types = (
        jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type)
        for x in (lhs, rhs)
    )
    try:
        result = _type_in_lax(*types, axes, preferred)
    except TypeError as error:
        shapes = f"lhs has shape {lhs.shape}, rhs has shape {rhs.shape}"
        raise TypeError(f"{error} ({shapes} and dimension_numbers is {axes})") from None
    contraction = Contraction.from_dimension_numbers(lhs.ndim, rhs.ndim, axes)
    product = _describe(
        contraction, precision, result.dtype, out_sharding, weak_type=result.weak_type
    )
    return multiply(product, lhs, rhs)


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: None = None,
    optimize: str | bool | list[tuple[int, ...]] = "auto",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Sharding = None,
    reduction_order: None = None,
) -> jax.Array:
    """`jax.numpy.einsum`, except that f32 is true f32 unless `precision` asks for TF32."""
    _refuse_order("jax.numpy.einsum", reduction_order)
    if isinstance(subscripts, str) and len(operands) == 2 and out is None:
        # One product can write its axes in any order, where jnp.einsum would transpose them after.
        a, b = (_as_array("einsum", "each operand", x) for x in operands)
        if contraction := Contraction.from_subscripts(subscripts, a.shape, b.shape):
            return _contract(contraction, a, b, precision, preferred_element_type, out_sharding)
    # jnp.einsum is jitted, so what the environment says must be in its cache key.
    with options(tile=current_options().tile):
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
