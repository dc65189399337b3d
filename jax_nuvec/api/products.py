"""The drop-in products. Each checks its arguments, names its axes and binds a primitive."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_nuvec.api.arguments import (
    PackedWeight,
    Sharding,
    as_array,
    describe,
    prepare_matmul,
    promote,
    refuse_order,
    type_in_lax,
)
from jax_nuvec.api.eager.caching import cached
from jax_nuvec.api.groups import Request, prepare_groups
from jax_nuvec.api.quantized.calls import takes_quantized
from jax_nuvec.ops.base.contraction import Contraction
from jax_nuvec.ops.base.precision import resolve_precision
from jax_nuvec.ops.base.settings import current_options, options
from jax_nuvec.ops.dot.primitive import multiply
from jax_nuvec.ops.ragged.primitive import multiply_groups


@cached()
@takes_quantized("a", "b")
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
    refuse_order("jax.numpy.matmul", reduction_order)
    product, a, b = prepare_matmul("matmul", a, b, precision, preferred_element_type, out_sharding)
    return multiply(product, a, b)


def read_dimension_numbers(given: Any) -> lax.DotDimensionNumbers:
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
) -> jax.Array:
    """`jax.lax.dot_general`, except that f32 is true f32 unless `precision` asks for TF32."""
    refuse_order("jax.lax.dot_general", reduction_order)
    lhs, rhs = as_array("dot_general", "lhs", lhs), as_array("dot_general", "rhs", rhs)
    axes = read_dimension_numbers(dimension_numbers)
    preferred = None if preferred_element_type is None else np.dtype(preferred_element_type)
    types = (
        jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type)
        for x in (lhs, rhs)
    )
    try:
        result = type_in_lax(*types, axes, preferred)
    except TypeError as error:
        shapes = f"lhs has shape {lhs.shape}, rhs has shape {rhs.shape}"
        raise TypeError(f"{error} ({shapes} and dimension_numbers is {axes})") from None
    contraction = Contraction.from_dimension_numbers(lhs.ndim, rhs.ndim, axes)
    product = describe(
        contraction, (lhs, rhs), precision, result.dtype, out_sharding, result.weak_type
    )
    return multiply(product, lhs, rhs)


@cached()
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
    refuse_order("jax.numpy.einsum", reduction_order)
    for x in (subscripts, *operands):
        if isinstance(x, PackedWeight):
            raise x.refusal("einsum", "an operand")
    if isinstance(subscripts, str) and len(operands) == 2 and out is None:
        # One product can write its axes in any order, where jnp.einsum would transpose them after.
        a, b = (as_array("einsum", "each operand", x) for x in operands)
        if contraction := Contraction.from_subscripts(subscripts, a.shape, b.shape):
            a, b, dtype, weak_type = promote(preferred_element_type, a, b)
            product = describe(contraction, (a, b), precision, dtype, out_sharding, weak_type)
            return multiply(product, a, b)
    dtypes = [x.dtype for x in operands if hasattr(x, "dtype")]
    # With three operands, a 16-bit one says nothing of a product of the other two.
    is_alike = len(dtypes) <= 2 or len(set(dtypes)) == 1
    # jnp.einsum is jitted, so what the environment says must be in its cache key.
    with options(tile=current_options().tile):
        return jnp.einsum(
            subscripts,
            *operands,
            out=out,
            optimize=optimize,
            precision=resolve_precision(precision, *dtypes if is_alike else ()),
            preferred_element_type=preferred_element_type,
            _dot_general=dot_general,
            out_sharding=out_sharding,
        )


@cached()
@takes_quantized("lhs", "rhs")
def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: None = None,
    out_sharding: Sharding = None,
    *,
    reduction_order: None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`, except that f32 is true f32 unless `precision` asks for TF32.

    The first `group_sizes[0]` rows of `lhs` are multiplied by `rhs[0]`, the next by `rhs[1]`, and
    so on. Rows after the last group are zero. A negative size counts as zero, and groups are cut
    off at the last row.
    """
    refuse_order("jax.lax.ragged_dot", reduction_order)
    if group_offset is not None:
        raise NotImplementedError(
            "ragged_dot: group_offset must be None, as for jax.lax.ragged_dot. Slice rhs and"
            " group_sizes to the groups that you want, and lhs to their rows."
        )
    how = Request("ragged_dot", precision, preferred_element_type, out_sharding)
    product, like, operands = prepare_groups(how, {"lhs": lhs, "rhs": rhs}, group_sizes)
    return multiply_groups(product, like, *operands)
