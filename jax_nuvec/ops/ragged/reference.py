"""A ragged product's parameters, and its definition in plain lax."""

import functools
from dataclasses import dataclass, replace
from enum import Enum

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.epilogue.translation import FLOATS
from jax_nuvec.ops.base.precision import (
    Precision,
    accumulator_dtype,
    in_common_dtype,
    precision_for_lax,
)
from jax_nuvec.ops.base.settings import Options

Shape = tuple[int, ...]


class Form(Enum):
    """What a group computes from its rows `a` and `b`, or its matrix `b`.

    Each form's transposes are among the three.
    """

    NN = "a @ b"
    NT = "a @ b.T"
    TN = "a.T @ b"


# The labels of a ragged product's axes. Any leading axes take those after them.
ROWS, INNER, OUTER, GROUPS = range(4)
DIMENSION_NUMBERS = {
    Form.NN: lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), [0], [0]),
    Form.NT: lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0]),
    Form.TN: lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], []),
}


@dataclass(frozen=True)
class RaggedProduct:
    """Its operands are `a`, `b` and the group sizes.

    `vmap` gives all three the same number of leading axes, of size 1 where an operand is shared.
    """

    form: Form
    precision: Precision
    dtype: np.dtype
    """The result's."""
    options: Options

    def __str__(self) -> str:
        return f"{self.form.value} {self.precision}"


def leading_shape(a: Shape, b: Shape, sizes: Shape) -> Shape:
    count = len(sizes) - 1
    return jnp.broadcast_shapes(a[:count], b[:count], sizes[:count])


def dimensions(form: Form, a: Shape, b: Shape) -> tuple[int, int, int]:
    """M, N and K, of which M or K is the ragged one."""
    m, k = (a[-1], a[-2]) if form is Form.TN else a[-2:]
    return m, b[-2] if form is Form.NT else b[-1], k


def result_shape(form: Form, a: Shape, b: Shape, sizes: Shape) -> Shape:
    groups = sizes[-1:] if form is Form.TN else ()
    return *leading_shape(a, b, sizes), *groups, *dimensions(form, a, b)[:2]


def is_huge(length: int) -> bool:
    """Whether int32 cannot count this many rows."""
    return not jax.export.is_symbolic_dim(length) and length > np.iinfo(np.int32).max


def as_row_counts(sizes: jax.Array, length: int) -> jax.Array:
    """In int32, as kernels read them, or for more rows in the widest type that JAX allows."""
    dtype = jax.dtypes.canonicalize_dtype(np.uint64 if is_huge(length) else np.int32)
    if np.can_cast(sizes.dtype, dtype):
        return sizes.astype(dtype)
    largest = min(np.iinfo(dtype).max, jnp.iinfo(sizes.dtype).max)
    return jnp.clip(sizes, 0, sizes.dtype.type(largest)).astype(dtype)


def group_ends(sizes: jax.Array, length: int) -> jax.Array:
    """As the kernels read the sizes: none is negative, and no group passes `length`."""
    if is_huge(length):
        length = sizes.dtype.type(min(length, np.iinfo(sizes.dtype).max))
    clipped = jnp.clip(sizes, 0, length)
    return lax.associative_scan(lambda x, y: x + jnp.minimum(y, length - x), clipped, axis=-1)


def _one_product(a: jax.Array, b: jax.Array, sizes: jax.Array, product: RaggedProduct) -> jax.Array:
    if sizes.size == 0:
        shape = result_shape(product.form, a.shape, b.shape, sizes.shape)
        return jnp.zeros_like(a, product.dtype, shape)
    if jnp.iscomplexobj(a):
        # XLA's GPU compiler crashes on a complex ragged dot (JAX 0.11.2).
        real = replace(product, dtype=a.real.dtype)
        (rr, ri), (ir, ii) = (
            [_one_product(x, y, sizes, real) for y in (b.real, b.imag)] for x in (a.real, a.imag)
        )
        return lax.complex(rr - ii, ri + ir).astype(product.dtype)
    is_float = a.dtype in FLOATS and product.dtype in FLOATS
    return lax.ragged_dot_general(
        a,
        b,
        jnp.diff(group_ends(sizes, a.shape[0]), prepend=sizes.dtype.type(0)),
        DIMENSION_NUMBERS[product.form],
        precision_for_lax(product.precision, a.dtype),
        accumulator_dtype(a.dtype) if is_float else product.dtype,
    ).astype(product.dtype)


def reference(a: jax.Array, b: jax.Array, sizes: jax.Array, *, product: RaggedProduct) -> jax.Array:
    a, b = in_common_dtype(a, b, product.dtype)
    function = functools.partial(_one_product, product=product)
    leading = leading_shape(a.shape, b.shape, sizes.shape)
    for _ in leading:
        function = jax.vmap(function)
    return function(
        *(jnp.broadcast_to(x, leading + x.shape[len(leading) :]) for x in (a, b, sizes))
    )
