"""Which equations must go with a quantisation, if it is to run before the body that holds it."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jax_nuvec.jaxprs.dataflow import MOVES
from jax_nuvec.jaxprs.numbering import is_pure
from jax_nuvec.transforms.accelerate.residuals.recomputable import variables
from jax_nuvec.transforms.accelerate.sharing_mark import shared_p

_VIEWS = {*MOVES, "convert_element_type", "mesh_cast", shared_p.name}


class Movable:
    """The equations that depend on nothing but the `given` variables."""

    def __init__(self, eqns: Sequence[JaxprEqn], given: Collection[Var]) -> None:
        self.eqns: list[JaxprEqn] = []
        self._writers: dict[Var, JaxprEqn] = {}
        for eqn in filter(is_pure, eqns):
            if all(x in given or x in self._writers for x in variables(eqn.invars)):
                self.eqns.append(eqn)
                self._writers |= dict.fromkeys(eqn.outvars, eqn)

    def writer(self, atom: Any) -> JaxprEqn | None:
        return self._writers.get(atom) if isinstance(atom, Var) else None

    def views_before(self, eqn: JaxprEqn) -> Iterator[JaxprEqn]:
        """Those through which it reads its first operand, nearest first."""
        while (writer := self.writer(eqn.invars[0])) and writer.primitive.name in _VIEWS:
            yield (eqn := writer)

    def with_sources(self, chosen: Collection[JaxprEqn]) -> list[JaxprEqn]:
        """In order."""
        found, waiting = set(chosen), list(chosen)
        while waiting:
            waiting += (new := set(filter(None, map(self.writer, waiting.pop().invars))) - found)
            found |= new
        return [eqn for eqn in self.eqns if eqn in found]
