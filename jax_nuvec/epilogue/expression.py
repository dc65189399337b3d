"""The CUDA expression of a formula."""

import math
from collections.abc import Sequence

import numpy as np

from jax_nuvec.epilogue.formula import CUDA_TYPES, Argument, Constant, Formula, Operation
from jax_nuvec.epilogue.operations import APPROXIMATIONS, OPERATIONS
from jax_nuvec.epilogue.shortcuts import with_shortcuts


def _literal(constant: Constant) -> str:
    value = constant.value.item()
    if isinstance(value, complex):
        halves = constant.bits[:4], constant.bits[4:]
        return f"c64{{{', '.join(_literal(Constant(x, np.dtype(np.float32))) for x in halves)}}}"
    if not isinstance(value, float):
        return str(int(value))
    if math.isfinite(value):
        return f"{value.hex()}f"
    return f"__int_as_float({np.frombuffer(constant.bits, np.int32)[0]})"


def _text(step: Operation, names: Sequence[str], types: Sequence[str], approximate: bool) -> str:
    name, params = step.primitive.name, dict(step.params)
    is_loose = approximate and params.get("accuracy") is None and name in APPROXIMATIONS
    template = (APPROXIMATIONS if is_loose else OPERATIONS[types[step.operands[0]]])[name]
    operands = [names[index] for index in step.operands]
    return template.format(*operands) if isinstance(template, str) else template(operands, params)


def cuda_expression(formula: Formula, *, approximate: bool = False, wide: str = "f32") -> str:
    """In terms of `sum`, `x0`, `x1` and so on, as `Output.expression` is. They have type `wide`."""
    formula = with_shortcuts(formula) if approximate else formula
    names: list[str] = []
    types: list[str] = []
    lines = []
    for index, step in enumerate(formula):
        if isinstance(step, Argument):
            names.append(f"x{step.position - 1}" if step.position else "sum")
            types.append(wide)
            continue
        if isinstance(step, Constant):
            text = _literal(step)
        else:
            text = _text(step, names, types, approximate)
        names.append(f"v{index}")
        types.append("c64" if step.dtype == np.complex64 else CUDA_TYPES[step.dtype.name])
        lines.append(f"const {types[-1]} {names[-1]} = {text};")
    return "\n".join(["[&] {", *lines, f"return {names[-1]};", "}()"]) if lines else names[-1]
