"""Sees through the transposes, broadcasts and conjugates before a product, which XLA would copy."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.interpreters import mlir

_CONSTRAINT = "sdy.sharding_constraint"
_VIEWS = "stablehlo.transpose", "stablehlo.broadcast_in_dim", "stablehlo.reshape"
_PLACED_BY_READERS = "nuvec.placed_by_readers"


class View(NamedTuple):
    """An array as strides, in elements, over a dense row-major one."""

    source: Any
    strides: tuple[int, ...]
    conjugated: bool = False


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(mlir.ir.RankedTensorType(value.type).shape)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Row-major, with 0 for an axis of size 1."""
    return tuple(0 if n == 1 else math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape))


def producer_name(value: Any) -> str | None:
    return value.owner.operation.name if hasattr(value.owner, "operation") else None


def is_only_viewed(value: Any) -> bool:
    """Whether nothing reads it but views that nothing reads."""
    readers = (use.owner.operation for use in value.uses)
    return all(x.name in (*_VIEWS, _CONSTRAINT) and is_only_viewed(x.results[0]) for x in readers)


def unconstrained(value: Any) -> Any:
    return unconstrained(value.owner.operands[0]) if producer_name(value) == _CONSTRAINT else value


def let_readers_place(value: Any) -> None:
    """Has `see_through` pass every sharding constraint on it and on its views."""
    value.owner.attributes[_PLACED_BY_READERS] = mlir.ir.UnitAttr.get()


def _is_placed_by_readers(value: Any) -> bool:
    while producer_name(value) and _PLACED_BY_READERS not in value.owner.attributes:
        if producer_name(value) not in (*_VIEWS, _CONSTRAINT):
            return False
        value = value.owner.operands[0]
    return producer_name(value) is not None


def _restates_sharding(value: Any) -> bool:
    """On an explicit mesh JAX states the sharding of every result, often more than once."""
    if producer_name(value) != _CONSTRAINT:
        return False
    (operand,) = value.owner.operands
    if producer_name(operand) == _CONSTRAINT:
        return operand.owner.attributes["sharding"] == value.owner.attributes["sharding"]
    return see_through(operand).source != operand


def _conjugated_by(value: Any) -> Any:
    """The `z` of `complex(real(z), -imag(z))`, which is how JAX lowers a conjugate."""
    if producer_name(value) != "stablehlo.complex":
        return None
    real, negated = value.owner.operands
    if (producer_name(real), producer_name(negated)) != ("stablehlo.real", "stablehlo.negate"):
        return None
    (z,), (imaginary,) = real.owner.operands, negated.owner.operands
    is_of_z = producer_name(imaginary) == "stablehlo.imag" and imaginary.owner.operands[0] == z
    return z if is_of_z and z.type == value.type else None


def _strides_after(value: Any, strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """Given those of its producer's operand. None if the producer moves the data."""
    shape, producer, name = shape_of(value), value.owner, producer_name(value)
    if name == "stablehlo.transpose":
        return tuple(strides[axis] for axis in producer.attributes["permutation"])
    if name == "stablehlo.broadcast_in_dim":
        kept = dict(zip(producer.attributes["broadcast_dimensions"], strides, strict=True))
        return tuple(kept.get(axis, 0) for axis in range(len(shape)))
    before = zip(shape_of(producer.operands[0]), strides, strict=True)
    axes = [(size, stride) for size, stride in before if size != 1]
    if [size for size, _ in axes] == [size for size in shape if size != 1]:
        return tuple(0 if size == 1 else axes.pop(0)[1] for size in shape)
    return None


def see_through(value: Any, *, on_explicit_mesh: bool = False, conjugates: bool = False) -> View:
    look = functools.partial(see_through, on_explicit_mesh=on_explicit_mesh, conjugates=conjugates)
    # XLA would also gather an array once for each statement that a product reads it through.
    if on_explicit_mesh and _restates_sharding(value):
        return look(value.owner.operands[0])
    if producer_name(value) == _CONSTRAINT and _is_placed_by_readers(value):
        return look(value.owner.operands[0])
    if conjugates and (z := _conjugated_by(value)) is not None:
        view = look(z)
        return view._replace(conjugated=not view.conjugated)
    if producer_name(value) in _VIEWS:
        view = look(value.owner.operands[0])
        if (strides := _strides_after(value, view.strides)) is not None:
            return view._replace(strides=strides)
    return View(value, dense_strides(shape_of(value)))
