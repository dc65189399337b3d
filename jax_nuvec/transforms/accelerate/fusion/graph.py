"""A jaxpr's equations, named by their places, with who writes and who reads each value."""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, Var

from jax_nuvec.epilogue.formula import TRANSCENDENTALS
from jax_nuvec.epilogue.translation import FLOATS, MOST_STEPS, obstacle
from jax_nuvec.jaxprs.rewriting import as_call

_VIEWS = {"broadcast_in_dim", "reshape", "squeeze", "pvary", "reshard", "convert_element_type"}
_NON_LINEAR = {*TRANSCENDENTALS, "max", "min"}
# XLA cannot fuse element-wise work into what these read.
_READS_FROM_MEMORY = {
    *("dot_general", "ragged_dot_general", "scan", "while", "cond"),
    *("nuvec_product", "nuvec_ragged_product", "nuvec_compound_ragged_product"),
}
MOST_WHOLE_INPUTS = 2
"""Each takes registers, and shared memory that the main loop would have for its stages."""


def is_whole(atom: Any, acc: Any) -> bool:
    return atom.aval.shape == acc.aval.shape and isinstance(atom, Var)


def is_non_linear(eqn: Any) -> bool:
    _, body = as_call(eqn)
    return any(map(is_non_linear, body.eqns)) if body else eqn.primitive.name in _NON_LINEAR


def is_constraint(eqn: Any) -> bool:
    return eqn.primitive.name == "sharding_constraint" and eqn.params["layout"] is None


def is_plain_rounding(eqn: Any) -> bool:
    """A checkpoint puts one on each residual that the forward pass reads too."""
    if eqn.primitive is not lax.reduce_precision_p:
        return False
    info = jnp.finfo(eqn.outvars[0].aval.dtype)
    return (eqn.params["exponent_bits"], eqn.params["mantissa_bits"]) == (info.nexp, info.nmant)


def is_mark(eqn: Any) -> bool:
    """Whether it leaves a value as it is, and says something about it."""
    is_identity = eqn.primitive.name == "name" or is_constraint(eqn) or is_plain_rounding(eqn)
    return is_identity and eqn.outvars[0].aval.dtype in FLOATS


def _has_order(eqn: Any) -> bool:
    """A collective's effect only says which mesh axes it uses."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


class Graph:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self.eqns: Sequence[Any] = jaxpr.eqns
        self.looked_through: set[int] = set()
        """The equations of the epilogues so far. One that others read stays in the jaxpr too."""
        self.readers = collections.defaultdict[Var, set[int]](set)
        """One past the last place stands for the jaxpr's results."""
        self._merged: dict[int, Sequence[int]] = {}
        self._spans: list[range] = []
        self._obstacle = functools.cache(lambda index: obstacle(jaxpr.eqns[index]))
        self._end = len(self.eqns)
        self._writer = {var: i for i, eqn in enumerate(self.eqns) for var in eqn.outvars}
        for index, atoms in enumerate([*(eqn.invars for eqn in self.eqns), jaxpr.outvars]):
            for var in atoms:
                if isinstance(var, Var):
                    self.readers[var].add(index)

    def take(self, members: Sequence[int], reads: Sequence[Any], epilogue: Iterable[int]) -> None:
        """Notes that one equation, with these operands, stands in for the members."""
        self._merged |= dict.fromkeys(members, members)
        self._spans.append(self._span(members, reads))
        self.looked_through.update(epilogue)
        # It may read from behind a view, where a later region must leave the value.
        for var in reads:
            if isinstance(var, Var):
                self.readers[var].add(members[0])

    def _span(self, members: Sequence[int], reads: Iterable[Any]) -> range:
        return range(min(members), max(*members, *(self.writer(x) or 0 for x in reads), 0) + 1)

    def can_replace(
        self, members: Sequence[int], reads: Sequence[Any], epilogue: Sequence[int]
    ) -> bool:
        """Whether one equation can stand in for the members, with no cycle and no effect moved."""
        constraints = [self.eqns[i].params for i in epilogue if is_constraint(self.eqns[i])]
        if any(x != constraints[0] for x in constraints):
            return False
        start, stop = (span := self._span(members, reads)).start, span.stop
        # An earlier stand-in may lead back from beyond the span.
        for other in sorted(self._spans, key=lambda x: x.start):
            stop = max(stop, other.stop) if other.start < stop else stop
        sources, seen, waiting = set(map(self.writer, reads)), set(members), list(members)
        has_effects = False
        while waiting:
            index = waiting.pop()
            readers = (i for x in self.eqns[index].outvars for i in self.readers[x] if i < stop)
            waiting += (new := {*readers, *self._merged.get(index, ())} - seen)
            seen |= new
            has_effects |= index >= start and _has_order(self.eqns[index])
        return sources.isdisjoint(seen) and not has_effects

    def name(self, index: int | None) -> str | None:
        """None for what is no equation, or no longer one."""
        if index is None or index == self._end or index in self._merged:
            return None
        return as_call(self.eqns[index])[0]

    def writer(self, atom: Any) -> int | None:
        return self._writer.get(atom) if isinstance(atom, Var) else None

    def result(self, index: int) -> Any:
        return self.eqns[index].outvars[0]

    def only_reader(self, var: Var) -> int | None:
        (index, *others) = self.readers[var] or [None]
        return None if others or self.name(index) is None else index

    def is_element_wise(self, index: int, like: Any) -> bool:
        """Whether a kernel that computes `like` can go on to this equation."""
        # A checkpoint's policy must go on seeing its own equations.
        if self.name(index) in (None, "remat2"):
            return False
        eqn, writer = self.eqns[index], self.eqns[self._writer[like]]
        is_alike = [x.aval.shape for x in eqn.outvars] == [like.aval.shape]
        is_plain = is_alike and eqn.ctx == writer.ctx and not eqn.effects
        return is_plain and (is_mark(eqn) or not self._obstacle(index))

    def may_join(self, index: int, acc: Any) -> bool:
        """The same, for an equation that no other epilogue has."""
        return index not in self.looked_through and self.is_element_wise(index, acc)

    def is_view(self, index: int) -> bool:
        """Whether the equation only gives an input its shape, or widens it."""
        if self.name(index) not in _VIEWS or self._obstacle(index):
            return False
        eqn = self.eqns[index]
        source, result = eqn.invars[0].aval, eqn.outvars[0].aval
        widens = source.dtype in FLOATS and source.dtype.itemsize <= result.dtype.itemsize
        return widens or not isinstance(eqn.invars[0], Var)

    def is_stored(self, var: Any) -> bool:
        """Whether XLA would write it to memory, and not fuse its making into each reader."""
        return any(
            index == self._end
            or self.eqns[index].primitive.name in _READS_FROM_MEMORY
            or (
                self.eqns[index].primitive in (lax.reshape_p, lax.transpose_p)
                and self.is_stored(self.result(index))
            )
            for index in self.readers[var]
        )

    def with_feeders(
        self, chain: Iterable[int], acc: Any, gate: Any = None, *, marks: bool = False
    ) -> list[int]:
        """XLA would recompute these for the chain, and must not be made to store their results.

        A mark is among them only with `marks`, since its copy would mark a second value.
        """
        found, whole = set(chain), set[Var]()
        atoms = [atom for index in sorted(found) for atom in self.eqns[index].invars]
        # Stopping early leaves too many inputs, for which the chain is refused.
        while atoms and len(found) < MOST_STEPS and len(whole) <= MOST_WHOLE_INPUTS:
            atom = atoms.pop()
            if atom is acc or atom is gate or (index := self.writer(atom)) in found:
                continue
            if index is not None and (
                self.is_view(index)
                or (
                    self.is_element_wise(index, acc)
                    and not self.is_stored(atom)
                    and (marks or not is_mark(self.eqns[index]))
                )
            ):
                found.add(index)
                atoms += self.eqns[index].invars
            elif is_whole(atom, acc):
                whole.add(atom)
        return sorted(found)

    def inputs_of(self, epilogue: Sequence[int], *accs: Any) -> list[Any]:
        read = (x for index in epilogue for x in self.eqns[index].invars if isinstance(x, Var))
        return [x for x in dict.fromkeys(read) if x not in accs and self.writer(x) not in epilogue]

    def whole_inputs_of(self, epilogue: Sequence[int], *accs: Any) -> list[Any]:
        return [x for x in self.inputs_of(epilogue, *accs) if is_whole(x, accs[0])]

    def has_readable_inputs(self, epilogue: Sequence[int], *accs: Any) -> bool:
        are_floats = all(x.aval.dtype in FLOATS for x in self.inputs_of(epilogue, *accs))
        return are_floats and len(self.whole_inputs_of(epilogue, *accs)) <= MOST_WHOLE_INPUTS
