"""What a product does to each accumulator before rounding it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jax_nuvec.epilogue.formula import IDENTITY, MUST_ROUND, Argument, Constant, Formula, Operation
from jax_nuvec.epilogue.rounding import rounded


def widened(dtype: np.dtype) -> np.dtype:
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


def vary_over(x: jax.Array, axes: Iterable[Any]) -> jax.Array:
    missing = frozenset(axes) - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x


def vary_like(arrays: Sequence[jax.Array], *others: jax.Array) -> list[jax.Array]:
    """Inside shard_map, the cast's transpose is what sums a replicated operand's gradient."""
    union = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in (*arrays, *others)))
    return [vary_over(x, union) for x in arrays]


def evaluate(formula: Formula, acc: jax.Array, *inputs: jax.Array) -> jax.Array:
    dtype = widened(acc.dtype)
    arguments = jnp.broadcast_arrays(*vary_like([x.astype(dtype) for x in (acc, *inputs)]))
    values: list[jax.Array] = []
    for step in formula:
        if isinstance(step, Argument):
            values.append(arguments[step.position])
        elif isinstance(step, Constant):
            values.append(lax.full_like(arguments[0], step.value, step.dtype))
        else:
            operands, params = [values[index] for index in step.operands], dict(step.params)
            if step.primitive is lax.convert_element_type_p:
                cast = operands[0].astype(params["new_dtype"])
                cast = rounded(cast) if MUST_ROUND in step.params else cast
                values.append(cast.astype(step.dtype))
            else:
                values.append(step.primitive.bind(*operands, **params))
    return values[-1]


def mapped(definition: Callable[..., Any], are_mapped: Sequence[bool]) -> Callable[..., Any]:
    """With one more leading axis, of size 1 in the arguments that are not mapped."""

    def apply(*arguments: jax.Array) -> Any:
        pairs = zip(arguments, are_mapped, strict=True)
        given = (x if is_mapped else x.squeeze(0) for x, is_mapped in pairs)
        return jax.vmap(definition, [0 if x else None for x in are_mapped])(*given)

    return apply


def to_front(x: jax.Array, axis: int | None) -> jax.Array:
    """An argument as `mapped` takes it."""
    return lax.expand_dims(x, [0]) if axis is None else jnp.moveaxis(x, axis, 0)


def of_chosen(
    function: Callable[..., Any], arguments: Sequence[Any], chosen: Sequence[int]
) -> Callable[..., Any]:
    """The function of the arguments at these places alone."""

    def apply(*values: jax.Array) -> Any:
        given = dict(zip(chosen, values, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(arguments)))

    return apply


def _jvp(
    function: Callable[..., Any], arguments: Sequence[Any], tangents: dict[int, jax.Array]
) -> Any:
    at = [arguments[i] for i in tangents]
    return jax.jvp(of_chosen(function, arguments, [*tangents]), at, [*tangents.values()])


def tangent_of(
    function: Callable[..., Any], arguments: Sequence[Any], tangents: dict[int, jax.Array]
) -> Any:
    return _jvp(function, arguments, tangents)[1]


def jvp_of(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """For a primitive's rule, which is given symbolic zeros."""
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    return _jvp(function, primals, moving)


def cotangents_of(
    function: Callable[..., Any], arguments: Sequence[Any], chosen: Sequence[int], cotangent: Any
) -> dict[int, jax.Array]:
    """For the arguments at these places, by place."""
    at = [arguments[i] for i in chosen]
    _, pull_back = jax.vjp(of_chosen(function, arguments, chosen), *at)
    return dict(zip(chosen, pull_back(cotangent), strict=True))


def primitives_of(*formulas: Formula) -> tuple[str, ...]:
    steps = (step for formula in formulas for step in formula if isinstance(step, Operation))
    return tuple(dict.fromkeys(step.primitive.name for step in steps))


class Epilogue(NamedTuple):
    """Its inputs have the accumulator's rank, and broadcast to it."""

    formula: Formula = IDENTITY
    definition: Callable[..., jax.Array] | None = None
    """The same function with its own derivative rules. Unlike the formula, it takes one shape."""
    last_cast: np.dtype | None = None
    """One that XLA may not drop. The formula leaves it to the kernel's store."""
    bias: int | None = None
    """The argument that the definition first adds to the accumulator, and so has its derivative."""

    @property
    def is_identity(self) -> bool:
        return self.formula == IDENTITY and self.definition is None and self.last_cast is None

    @property
    def primal(self) -> "Epilogue":
        """Takes any shape and compares by value, but must not be differentiated."""
        return self._replace(definition=None, bias=None)

    @property
    def primitives(self) -> tuple[str, ...]:
        return primitives_of(self.formula)

    def apply(self, acc: jax.Array, *inputs: jax.Array) -> jax.Array:
        if self.definition:
            return self.definition(acc, *inputs)
        result = acc if self.formula == IDENTITY else evaluate(self.formula, acc, *inputs)
        return result if self.last_cast is None else rounded(result.astype(self.last_cast))

    def mapped(self, are_mapped: Sequence[bool]) -> "Epilogue":
        return self._replace(definition=self.definition and mapped(self.definition, are_mapped))
