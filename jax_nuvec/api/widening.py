"""Traces a user's element-wise function as a kernel runs it: in f32, and rounded once."""

# JAX annotates a variable's aval with a base class that has no shape or dtype.
# mypy: disable-error-code="attr-defined"

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.typing import DTypeLike

from jax_nuvec.api.arguments import as_array
from jax_nuvec.epilogue.casts import is_rounding_cast, is_rounding_step, with_roundings
from jax_nuvec.epilogue.dtype_dependence import is_same_function
from jax_nuvec.epilogue.evaluation import widened
from jax_nuvec.epilogue.translation import FLOATS

Operand = jax.Array | int


class Widened(NamedTuple):
    jaxpr: ClosedJaxpr
    """Of the accumulators, and then the arrays."""
    arrays: list[jax.Array]
    types: Any
    """A pytree, as the function alone returns it."""


def as_operand(function: str, name: str, value: Any) -> Operand:
    """A Python int stays one, since no kernel reads integers, and `x ** 2` is not `x ** 2.0`."""
    return value if type(value) is int else as_array(function, name, value)


def _without_weak_f64(x: Any) -> Any:
    """Of an array or its type. In 64-bit mode a Python float is f64."""
    is_type = isinstance(x, jax.core.ShapedArray)
    if not ((x if is_type else jax.typeof(x)).weak_type and x.dtype == "f8"):
        return x
    return x.update(dtype=FLOATS[-1], weak_type=False) if is_type else x.astype(FLOATS[-1])


def _trace_if_same(
    widely: Callable[..., Any], arguments: Sequence[Any], narrow: ClosedJaxpr
) -> ClosedJaxpr | None:
    """None if the function depends on its arguments' dtypes, and so means something else in f32."""
    if [widened(x.dtype) for x in arguments] == [x.dtype for x in narrow.in_avals]:
        return jax.make_jaxpr(widely)(*arguments)
    try:
        wide = jax.make_jaxpr(widely)(*arguments)
    except Exception:  # It ran as typed, so it refuses f32, in whatever way it likes.
        return None
    return wide if is_same_function(narrow, wide) else None


def trace_widely(
    fn: Callable[..., Any],
    operands: Sequence[Operand],
    accumulators: Sequence[Any] = (),
    wide: np.dtype = FLOATS[-1],
    dtype: DTypeLike | None = None,
) -> Widened:
    """`fn` first takes `accumulators`: of these types unfused, and of `wide` in a kernel.

    `dtype` overrides that of its results. A function that depends on its dtype runs as typed, and
    rounds at every step. Types may stand for the arrays among the `operands`.
    """
    arrays = [x for x in operands if not isinstance(x, int)]

    def call(*values: jax.Array) -> Any:
        given = iter(values[len(accumulators) :])
        return fn(
            *values[: len(accumulators)],
            *(x if isinstance(x, int) else next(given) for x in operands),
        )

    narrow, types = jax.make_jaxpr(call, return_shape=True)(*accumulators, *arrays)
    if dtype is not None:
        canonical = jax.dtypes.canonicalize_dtype(dtype)
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, canonical), types)
    likes = jax.tree.leaves(types)
    if all(x.dtype in FLOATS for x in likes):
        arrays = list(map(_without_weak_f64, arrays))
    arguments = *(x.update(dtype=wide, weak_type=False) for x in accumulators), *arrays

    def widely(*values: jax.Array) -> list[jax.Array]:
        with jax.numpy_dtype_promotion("standard"):
            return jax.tree.leaves(call(*(x.astype(widened(x.dtype)) for x in values)))

    def as_typed(*values: jax.Array) -> list[jax.Array]:
        typed = (x.astype(y.dtype) for x, y in zip(values, narrow.in_avals, strict=True))
        return jax.core.eval_jaxpr(narrow.jaxpr, narrow.consts, *typed)

    if (traced := _trace_if_same(widely, arguments, narrow)) is not None:
        traced = with_roundings(traced, is_rounding_cast)
    else:
        traced = with_roundings(jax.make_jaxpr(as_typed)(*arguments), is_rounding_step)

    def rounded(*values: jax.Array) -> list[jax.Array]:
        results = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *values)
        return [jnp.asarray(x, like.dtype) for x, like in zip(results, likes, strict=True)]

    return Widened(jax.make_jaxpr(rounded)(*arguments), arrays, types)
