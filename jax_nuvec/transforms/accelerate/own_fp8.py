"""Finds the products that a program already runs in FP8, as Flax's `Fp8DotGeneralOp` does.

Such a program multiplies dequantised FP8 values, and XLA turns that into an FP8 product.
"""

from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import Jaxpr, Var

from jax_nuvec.jaxprs.dataflow import MOVES, Dataflow
from jax_nuvec.transforms.accelerate.sharing_mark import shared_p

REASON = "its operands are dequantised FP8, which XLA multiplies in FP8"

# What XLA looks through between an FP8 value and its product.
_SCALES_AND_MOVES = {*MOVES, "convert_element_type", "mul", "div", "select_n", shared_p.name}


def _is_dequantized(eqn: Any, operands: Sequence[bool | None]) -> bool:
    is_cast = eqn.primitive is lax.convert_element_type_p
    if is_cast and str(eqn.invars[0].aval.dtype).startswith(("float8_e4m3", "float8_e5m2")):
        return True
    return eqn.primitive.name in _SCALES_AND_MOVES and any(operands)


_follow = Dataflow(_is_dequantized)


def dequantized_in(jaxpr: Jaxpr, operands: tuple[bool | None, ...]) -> dict[Var, bool]:
    """`operands` says which of those of the equation that holds the jaxpr are such values."""
    # A JVP rule takes tangents too. Transposed, its products read a quantised cotangent.
    if len(jaxpr.invars) > len(operands) and operands.count(True) > 1:
        operands = (True,) * len(jaxpr.invars)
    return _follow(jaxpr, operands)
