"""Reads the arguments that the public products share, by the rules of jax.numpy."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_nuvec.ops.base.contraction import Contraction
from jax_nuvec.ops.base.precision import resolve_precision
from jax_nuvec.ops.base.settings import current_options
from jax_nuvec.ops.dot.reference import Product

Sharding = NamedSharding | PartitionSpec | None
_OUTER = ((), ()), ((), ())


class PackedWeight:
    """The base of `QuantizedWeight`, which only some arguments may be."""

    def refusal(self, function: str, name: str) -> TypeError:
        return TypeError(
            f"{function}: {name} cannot be a QuantizedWeight. One can be the weight, on the right,"
            " in x @ w and jax_nuvec's matmul, linear, gated_linear, fused_matmul, ragged_dot and"
            " experts. Elsewhere, pass its dequantize()."
        )


def as_array(function: str, name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, PackedWeight):
        raise value.refusal(function, name)
    if hasattr(value, "__jax_array__"):
        held = value.__jax_array__()
        if isinstance(held, PackedWeight):
            raise held.refusal(function, name)
        return held
    if isinstance(value, np.ndarray | np.generic | numbers.Number):
        return jnp.asarray(value)
    raise TypeError(f"{function}: {name} must be an array; got {type(value).__name__}")


def in_int32(indices: jax.Array, count: Any) -> jax.Array:
    """Indices outside 0..count-1 become -1."""
    indices = indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices
    is_inside = (indices >= 0) & (indices < jnp.asarray(count).astype(indices.dtype))
    return jnp.where(is_inside, indices.astype(np.int32), -1)


def require_function(function: str, name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(
            f"{function}: {name} must be a function, such as jax.nn.gelu; got {value!r}"
        )


def as_named_sharding(out_sharding: Sharding) -> NamedSharding | None:
    if isinstance(out_sharding, NamedSharding | None):
        return out_sharding
    if not isinstance(out_sharding, PartitionSpec):
        raise TypeError(f"out_sharding must be a NamedSharding or a spec; got {out_sharding!r}")
    if (mesh := jax.sharding.get_abstract_mesh()).empty:
        raise ValueError(f"out_sharding={out_sharding} needs a mesh: call it under jax.set_mesh")
    return NamedSharding(mesh, out_sharding)


def refuse_order(namesake: str, reduction_order: Any) -> None:
    if reduction_order is not None:
        raise NotImplementedError(
            "reduction_order must be None, since a kernel's plan sets the order of its sum; got"
            f" {reduction_order!r}. Use {namesake}, or options(batch_invariant=True)."
        )


def describe(
    contraction: Contraction,
    operands: tuple[jax.Array, jax.Array],
    precision: lax.PrecisionLike,
    dtype: DTypeLike,
    out_sharding: Sharding,
    weak_type: bool = False,
) -> Product:
    return Product(
        contraction,
        resolve_precision(precision, *(x.dtype for x in operands)),
        jax.dtypes.canonicalize_dtype(dtype),
        as_named_sharding(out_sharding),
        current_options(),
        weak_type,
    )


def align(
    function: str, a: ArrayLike, b: ArrayLike, names: tuple[str, str] = ("a", "b")
) -> tuple[jax.Array, jax.Array, Contraction]:
    """Applies matmul's rules: a leading axis that broadcasts is dropped, never repeated."""
    left, right = names
    a, b = as_array(function, left, a), as_array(function, right, b)
    shapes = f"{left} has shape {a.shape} and {right} has shape {b.shape}"
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"{function} needs operands with at least one axis; {shapes}")
    if a.shape[-1] != b.shape[-min(2, b.ndim)]:
        which = "second-to-last" if b.ndim > 1 else "only"
        raise TypeError(
            f"{function}: {left}'s last axis must match {right}'s {which} axis; {shapes}"
        )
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
def type_in_lax(
    lhs: jax.ShapeDtypeStruct,
    rhs: jax.ShapeDtypeStruct,
    axes: lax.DotDimensionNumbers,
    preferred_element_type: np.dtype | None,
) -> jax.ShapeDtypeStruct:
    """Raises where lax would."""
    return jax.eval_shape(
        lambda x, y: lax.dot_general(x, y, axes, None, preferred_element_type), lhs, rhs
    )


def promote(
    preferred_element_type: DTypeLike | None, a: jax.Array, b: jax.Array, *addends: jax.Array
) -> tuple[jax.Array, jax.Array, np.dtype, bool]:
    """Applies jax.numpy's promotion. Returns the operands, the result's dtype and if it is weak."""
    if preferred_element_type is not None:
        scalars = (jax.ShapeDtypeStruct((), x.dtype) for x in (a, b))
        return a, b, type_in_lax(*scalars, _OUTER, np.dtype(preferred_element_type)).dtype, False
    dtype, weak_type = jax.dtypes.result_type(a, b, *addends, return_weak_type_flag=True)
    if jax.typeof(a).weak_type != jax.typeof(b).weak_type:
        a, b = (x.astype(jnp.result_type(a, b)) for x in (a, b))
    return a, b, dtype, weak_type


def prepare_matmul(
    function: str,
    a: ArrayLike,
    b: ArrayLike,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    out_sharding: Sharding,
    names: tuple[str, str] = ("a", "b"),
) -> tuple[Product, jax.Array, jax.Array]:
    """The product that `matmul` binds, and its operands."""
    a, b, contraction = align(function, a, b, names)
    a, b, dtype, weak_type = promote(preferred_element_type, a, b)
    return describe(contraction, (a, b), precision, dtype, out_sharding, weak_type), a, b
