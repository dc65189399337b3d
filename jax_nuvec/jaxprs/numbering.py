"""Value numbering: which variables of a list of equations hold the same array."""

from collections.abc import Container, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_nuvec.jaxprs.rewriting import as_call, holding

# These keep equal work apart on purpose, or differ from call to call.
_NEVER_EQUAL = "remat2", "optimization_barrier", "rng_uniform"
_holds_unequal = holding(lambda eqn: as_call(eqn)[0] in _NEVER_EQUAL)


def is_pure(eqn: JaxprEqn) -> bool:
    """Whether its results follow from its operands, wherever and however often it runs."""
    return not (eqn.effects or _holds_unequal(eqn))


class Numbering:
    def __init__(self, eqns: Sequence[JaxprEqn], identities: Container[str] = ()) -> None:
        """`identities` names the primitives that return their operand."""
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Var, int] = {}
        self._unreshaped: dict[int, int] = {}
        self._first_type: dict[int, Any] = {}
        for eqn in eqns:
            if eqn.primitive.name in identities or eqn.primitive is lax.copy_p:
                self._known[eqn.outvars[0]] = self.of(eqn.invars[0])
            elif eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is None:
                self._add_reshape(eqn.invars[0], eqn.outvars[0])
            elif is_pure(eqn):
                self._add(eqn)

    def of(self, atom: Any) -> int:
        if isinstance(atom, Var):
            return self._known[atom] if atom in self._known else self._number(atom)
        is_number = atom.aval.shape == () and jnp.issubdtype(atom.aval.dtype, jnp.number)
        value = np.asarray(atom.val).tobytes() if is_number else id(atom.val)
        return self._number((atom.aval, value))

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _add_reshape(self, operand: Any, result: Var) -> None:
        """Any chain of reshapes equals one, or none."""
        source = self._unreshaped.get(given := self.of(operand), given)
        if self._first_type.setdefault(source, operand.aval) == result.aval:
            self._known[result] = source
        else:
            self._known[result] = self._number((source, result.aval))
            self._unreshaped[self._known[result]] = source

    def _add(self, eqn: JaxprEqn) -> None:
        key = eqn.primitive, eqn.ctx, tuple(eqn.params.items()), *map(self.of, eqn.invars)
        try:
            number = self._number(key)
        except TypeError:  # A parameter cannot be hashed.
            return
        self._known |= {x: self._number((number, i)) for i, x in enumerate(eqn.outvars)}
