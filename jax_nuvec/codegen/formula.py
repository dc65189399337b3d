"""An element-wise function of a product's sum and of its inputs, and its CUDA expression."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Primitive

from jax_nuvec.codegen.operations import APPROXIMATIONS, OPERATIONS, TRANSCENDENTALS

CUDA_TYPES = {"float32": "f32", "int32": "int", "bool": "bool"}


class Argument(NamedTuple):
    position: int
    """0 is the sum, and the inputs follow. All arrive in the sum's dtype."""


class Constant(NamedTuple):
    bits: bytes
    """Not a number, since 0.0 equals -0.0 and NaN equals nothing."""
    dtype: np.dtype

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]


class Operation(NamedTuple):
    primitive: Primitive
    operands: tuple[int, ...]
    """Earlier steps."""
    params: tuple[tuple[str, Any], ...]
    dtype: np.dtype


Step = Argument | Constant | Operation
Formula = tuple[Step, ...]
"""The last step is the result. It has no shapes, and equal formulas compute the same."""

IDENTITY: Formula = (Argument(0),)


def is_heavy(formula: Formula) -> bool:
    return any(isinstance(x, Operation) and x.primitive.name in TRANSCENDENTALS for x in formula)


def _literal(constant: Constant) -> str:
    value = constant.value.item()
    if not isinstance(value, float):
        return str(int(value))
    if math.isfinite(value):
        return f"{value.hex()}f"
    return f"__int_as_float({np.frombuffer(constant.bits, np.int32)[0]})"


def _text(step: Operation, names: Sequence[str], types: Sequence[str], approximate: bool) -> str:
    name, params = step.primitive.name, dict(step.params)
    template = OPERATIONS[types[step.operands[0]]][name]
    if approximate and params.get("accuracy") is None:
        template = APPROXIMATIONS.get(name, template)
    operands = [names[index] for index in step.operands]
    return template.format(*operands) if isinstance(template, str) else template(operands, params)


def cuda_expression(formula: Formula, *, approximate: bool = False) -> str:
    """In terms of `sum`, `x0`, `x1` and so on, as `Problem.epilogue` is."""
    names: list[str] = []
    types: list[str] = []
    lines = []
    for index, step in enumerate(formula):
        if isinstance(step, Argument):
            names.append(f"x{step.position - 1}" if step.position else "sum")
            types.append("f32")
            continue
        if isinstance(step, Constant):
            text = _literal(step)
        else:
            text = _text(step, names, types, approximate)
        names.append(f"v{index}")
        types.append(CUDA_TYPES[step.dtype.name])
        lines.append(f"const {types[-1]} {names[-1]} = {text};")
    return "\n".join(["[&] {", *lines, f"return {names[-1]};", "}()"]) if lines else names[-1]
