"""Sees through the transposes and broadcasts that feed a product, so that XLA need not copy."""

from typing import Any, NamedTuple

from jax.interpreters import mlir

from jax_nuvec.primitives.folding import dense_strides


class View(NamedTuple):
    """An array as strides, in elements, over a dense row-major one."""

    source: Any
    strides: tuple[int, ...]


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(mlir.ir.RankedTensorType(value.type).shape)


def see_through(value: Any) -> View:
    shape = shape_of(value)
    producer = value.owner
    name = producer.operation.name if hasattr(producer, "operation") else None
    if name in ("stablehlo.transpose", "stablehlo.broadcast_in_dim", "stablehlo.reshape"):
        source, strides = see_through(producer.operands[0])
        if name == "stablehlo.transpose":
            return View(source, tuple(strides[axis] for axis in producer.attributes["permutation"]))
        if name == "stablehlo.broadcast_in_dim":
            kept = dict(zip(producer.attributes["broadcast_dimensions"], strides, strict=True))
            return View(source, tuple(kept.get(axis, 0) for axis in range(len(shape))))
        before = zip(shape_of(producer.operands[0]), strides, strict=True)
        axes = [(size, stride) for size, stride in before if size != 1]
        if [size for size, _ in axes] == [size for size in shape if size != 1]:
            return View(source, tuple(0 if size == 1 else axes.pop(0)[1] for size in shape))
    return View(value, dense_strides(shape))
