"""Refuses a quantised weight's own derivative, which JAX would give as zeros or not explain."""

import sys
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

_ADVICE = (
    "A QuantizedWeight is frozen, and has no gradient. Keep it, and the arrays that it is made"
    " from, out of the differentiated arguments, or pass those through jax.lax.stop_gradient. Train"
    " an adapter beside it, or the array from its dequantize()."
)
# The functions behind grad, value_and_grad, jacrev and jacfwd.
_DIFFERENTIATORS = "value_and_grad_f", "jacfun"
_FLATTENERS = "tree_flatten", "tree_leaves", "tree_map"


@jax.custom_jvp
def frozen(x: jax.Array) -> jax.Array:
    return x


def _refuse_tangent(primals: Any, tangents: Any) -> Any:
    if not isinstance(tangents[0], SymbolicZero):
        raise TypeError(f"cannot differentiate through the making of a weight. {_ADVICE}")
    return primals[0], tangents[0]


frozen.defjvp(_refuse_tangent, symbolic_zeros=True)


def refuse_gradient() -> None:
    """For a flatten function. JAX checks an argument's leaves before any rule of ours could run."""
    frame = sys._getframe(1).f_back
    while frame and frame.f_code.co_name in _FLATTENERS:
        frame = frame.f_back
    is_differentiator = frame is not None and frame.f_code.co_name in _DIFFERENTIATORS
    if frame and is_differentiator and frame.f_globals.get("__name__", "").startswith("jax."):
        raise TypeError(f"cannot differentiate with respect to a weight. {_ADVICE}")
