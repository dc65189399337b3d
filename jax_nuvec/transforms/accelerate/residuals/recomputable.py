"""Which equations may run again in a backward pass, and which residuals must stay as they are.

XLA may hold a value in more bits than its dtype has, so a recomputed one can differ by a rounding.
Against a constant, as in ReLU's mask, that only moves the threshold by a rounding. But a value may
no longer equal its own maximum, and `round` would be off by a whole step. Those are not recomputed.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_nuvec.epilogue.translation import places_literal
from jax_nuvec.jaxprs.inlining import CUSTOM_CALLS, is_annotated, is_plain_call
from jax_nuvec.jaxprs.rewriting import as_call, jaxprs_in

_VIEWS = {"broadcast_in_dim", "reshape", "squeeze", "copy", "name", "stop_gradient", "pvary"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_ELEMENT_WISE = {
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp"),
    *("square", "one_minus_square", "integer_pow", "pow", "polynomial", "sqrt", "rsqrt", "cbrt"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "erf", "erfc"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "real", "imag", "conj", "complex"),
    *("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"),
    *("and", "or", "xor", "not", "is_finite", "select_n", "convert_element_type"),
}
_CHEAP = _VIEWS | _COMPARISONS | _ELEMENT_WISE
# What these read was saved by a checkpoint's policy, or is meant to be in memory.
_READS_AS_SAVED = "remat2", "optimization_barrier", "device_put"

_known: weakref.WeakKeyDictionary[Jaxpr, list[bool]] = weakref.WeakKeyDictionary()


def variables(atoms: Sequence[Any]) -> list[Var]:
    return [x for x in atoms if isinstance(x, Var)]


def is_inexact(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _is_ordinary(aval: Any) -> bool:
    """An array of numbers of known size, in the device's memory, with no reduction pending."""
    return (
        isinstance(aval, jax.core.ShapedArray)
        and (jnp.issubdtype(aval.dtype, jnp.number) or aval.dtype == bool)
        and all(isinstance(size, int) for size in aval.shape)
        and aval.memory_space == jax.memory.Space.Device
        and not (aval.sharding.spec.unreduced or aval.mat.unreduced)
    )


def _quantizes(eqn: Any) -> bool:
    if eqn.primitive.name != "convert_element_type" or not is_inexact(eqn.invars[0]):
        return False
    (result,) = eqn.outvars
    return not is_inexact(result) or result.aval.dtype.itemsize == 1


def _constants(eqns: Sequence[JaxprEqn]) -> set[Var]:
    """The variables that only restate a literal."""
    constants: set[Var] = set()
    for eqn in eqns:
        restates = eqn.primitive.name in _VIEWS or eqn.primitive.name == "convert_element_type"
        if (restates or places_literal(eqn)) and constants.issuperset(variables(eqn.invars)):
            constants.update(eqn.outvars)
    return constants


def _compares_data(eqn: JaxprEqn, constants: set[Var]) -> bool:
    if eqn.primitive.name not in _COMPARISONS or not is_inexact(eqn.invars[0]):
        return False
    return len(set(variables(eqn.invars)) - constants) == 2


def _is_cheap(eqn: JaxprEqn) -> bool:
    if eqn.effects or is_annotated(eqn) or len(eqn.outvars) != 1:
        return False
    name, body = as_call(eqn)
    if body is None:
        transposes = name == "reshape" and eqn.params["dimensions"] is not None
        is_cheap = (name in _CHEAP and not transposes) or places_literal(eqn)
    else:
        is_transparent = name in CUSTOM_CALLS or is_plain_call(eqn)
        # Smooth functions such as erfc's derivative split a float by its bits.
        steps = [
            x
            for x in body.eqns
            if name != "custom_jvp_call" or x.primitive is not lax.bitcast_convert_type_p
        ]
        is_cheap = is_transparent and len(recomputable(steps)) == len(steps)
    atoms = *eqn.invars, *eqn.outvars
    return is_cheap and all(_is_ordinary(x.aval) for x in atoms) and not _quantizes(eqn)


def recomputable(eqns: Sequence[JaxprEqn]) -> dict[Var, JaxprEqn]:
    """By their results, in order."""
    constants = _constants(eqns)
    return {x.outvars[0]: x for x in eqns if _is_cheap(x) and not _compares_data(x, constants)}


def pinned(eqns: Sequence[JaxprEqn]) -> set[Var]:
    """What the equations of a backward pass must read just as the forward pass wrote it."""
    constants = _constants(eqns)
    saved: set[Var] = set()
    compared: set[Var] = set()
    for eqn in reversed(eqns):
        name, _ = as_call(eqn)
        passes_on = (name in _CHEAP or name in CUSTOM_CALLS) and compared.intersection(eqn.outvars)
        if name in _READS_AS_SAVED:
            saved.update(variables(eqn.invars))
        elif passes_on or _compares_data(eqn, constants):
            compared.update(variables(eqn.invars))
        else:
            for body in jaxprs_in(eqn.params):
                # Before the arguments of a body come a branch's index, or the constants of another.
                flags = zip(eqn.invars[::-1], _pinned_arguments(body)[::-1], strict=False)
                compared.update(variables([x for x, is_pinned in flags if is_pinned]))
    return saved | compared


def _pinned_arguments(body: Jaxpr) -> list[bool]:
    if body not in _known:
        inner = pinned(body.eqns)
        _known[body] = [x in inner for x in body.invars]
    return _known[body]
