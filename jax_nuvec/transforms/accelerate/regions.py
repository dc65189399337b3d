"""The equations around a `dot_general` that one of our products can take in."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Var

from jax_nuvec.epilogue.formula import TRANSCENDENTALS
from jax_nuvec.epilogue.translation import FLOATS, MOST_INPUTS, MOST_STEPS, obstacle
from jax_nuvec.jaxprs.rewriting import as_call
from jax_nuvec.ops.base.contraction import Contraction, Labels

_VIEWS = {"broadcast_in_dim", "reshape", "squeeze", "pvary", "convert_element_type"}
_NON_LINEAR = {*TRANSCENDENTALS, "max", "min"}
# XLA cannot fuse element-wise work into what these read.
_READS_FROM_MEMORY = {"dot_general", "ragged_dot_general", "scan", "while", "cond"}
# The tensor cores are idle while an epilogue reads an input as large as the result.
_MOST_WHOLE_INPUTS = 2


class Region(NamedTuple):
    """Equations are named by their places in the jaxpr."""

    operands: tuple[Any, Any]
    contraction: Contraction
    acc: Any
    """The variable that holds the product, after its transposes."""
    members: list[int]
    """The dot, its transposes and the epilogue, in order. Only the last one's result is read."""
    epilogue: list[int]
    """With the equations that feed it, which others may read too."""
    first_reader: int | None = None
    """Of the pre-activation, if it is saved. Only the epilogue's last equation is then a member."""


def _is_whole(atom: Any, acc: Any) -> bool:
    return atom.aval.shape == acc.aval.shape and isinstance(atom, Var)


def _is_non_linear(eqn: Any) -> bool:
    _, body = as_call(eqn)
    return any(map(_is_non_linear, body.eqns)) if body else eqn.primitive.name in _NON_LINEAR


class Graph:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self.eqns: Sequence[Any] = jaxpr.eqns
        self._taken: set[int] = set()
        self._looked_through: set[int] = set()
        self._obstacle = functools.cache(lambda index: obstacle(jaxpr.eqns[index]))
        self._end = len(self.eqns)
        self._writer = {var: i for i, eqn in enumerate(self.eqns) for var in eqn.outvars}
        self._readers = collections.defaultdict(set)
        for index, atoms in enumerate([*(eqn.invars for eqn in self.eqns), jaxpr.outvars]):
            for var in atoms:
                if isinstance(var, Var):
                    self._readers[var].add(index)

    def take(self, region: Region) -> None:
        self._taken.update(region.members)
        self._looked_through.update(region.epilogue)

    def _name(self, index: int | None) -> str | None:
        """None for what is no equation, or no longer one."""
        if index is None or index == self._end or index in self._taken:
            return None
        return as_call(self.eqns[index])[0]

    def _writer_of(self, atom: Any) -> int | None:
        return self._writer.get(atom) if isinstance(atom, Var) else None

    def _untransposed(self, atom: Any, labels: Labels) -> tuple[Any, Labels]:
        while (index := self._writer_of(atom)) is not None and self._name(index) == "transpose":
            order = self.eqns[index].params["permutation"]
            labels = tuple(labels[order.index(axis)] for axis in range(len(order)))
            (atom,) = self.eqns[index].invars
        return atom, labels

    def _as_real(self, atom: Any, labels: Labels) -> tuple[Any, Labels] | None:
        """The f32 array of which an operand is a complex copy."""
        while (index := self._writer_of(atom)) is not None and self._name(index) == "conj":
            atom, labels = self._untransposed(self.eqns[index].invars[0], labels)
        if index is None or self._name(index) != "convert_element_type":
            return None
        cast = self.eqns[index]
        is_copy = (cast.invars[0].aval.dtype, atom.aval.dtype) == (np.float32, np.complex64)
        is_plain = is_copy and cast.params["sharding"] is None
        return self._untransposed(cast.invars[0], labels) if is_plain else None

    def _is_element_wise(self, index: int, acc: Any) -> bool:
        # A checkpoint's policy must go on seeing its own equations.
        if self._name(index) in (None, "remat2"):
            return False
        eqn, writer = self.eqns[index], self.eqns[self._writer[acc]]
        is_alike = [x.aval.shape for x in eqn.outvars] == [acc.aval.shape]
        return is_alike and eqn.ctx == writer.ctx and not eqn.effects and not self._obstacle(index)

    def _chains(self, acc: Any) -> Iterator[list[int]]:
        """Ever longer lists of element-wise equations from which only the last result escapes."""
        chain: list[int] = []
        waiting = set(self._readers[acc])
        made, whole = {acc}, set[Var]()
        while waiting and len(chain) < MOST_STEPS and len(whole - made) <= MOST_INPUTS:
            index = min(waiting)
            if index in self._looked_through or not self._is_element_wise(index, acc):
                return
            chain.append(index)
            waiting.remove(index)
            made.update(self.eqns[index].outvars)
            whole.update(x for x in self.eqns[index].invars if _is_whole(x, acc))
            if not waiting:
                yield list(chain)
            waiting |= self._readers[self.eqns[index].outvars[0]]

    def _chain_to_stored(self, acc: Any) -> list[int]:
        """The element-wise equations up to the first stored result, whoever else reads them."""
        reached: list[int] = []
        waiting = set(self._readers[acc])
        while waiting and len(reached) < MOST_STEPS:
            waiting.remove(index := min(waiting))
            if index not in self._looked_through and self._is_element_wise(index, acc):
                reached.append(index)
                if self._is_stored(result := self.eqns[index].outvars[0]):
                    break
                waiting |= self._readers[result]
        else:
            return []
        chain = [reached.pop()]
        for index in reversed(reached):
            if not self._readers[self.eqns[index].outvars[0]].isdisjoint(chain):
                chain.append(index)
        return chain[::-1]

    def _activates(self, chain: Sequence[int], acc: Any) -> bool:
        """Whether it is an optional bias and a non-linear function, so is never transposed."""
        if self.eqns[chain[0]].primitive is lax.add_p:
            acc, chain = self.eqns[chain[0]].outvars[0], chain[1:]
        is_non_linear = any(_is_non_linear(self.eqns[index]) for index in chain)
        return is_non_linear and not self.inputs_of(self._with_feeders(chain, acc), acc)

    def _exists_before(self, var: Var, place: int) -> bool:
        if (index := self._writer_of(var)) is None:
            return True
        # Another product that saves its pre-activation may move down to that one's first reader.
        may_move = self.eqns[index].primitive in (lax.dot_general_p, lax.transpose_p)
        return min(self._readers[var]) <= place if may_move else index < place

    def _saving_region(self, plain: Region) -> Region | None:
        """For an activation whose input a backward pass reads. XLA recomputes its steps there."""
        acc = plain.acc
        chain = self._chain_to_stored(acc)
        if not chain or chain[0] != min(self._readers[acc]) or not self._activates(chain, acc):
            return None
        epilogue = self._with_feeders(chain, acc)
        is_ready = all(self._exists_before(x, chain[0]) for x in self.inputs_of(epilogue, acc))
        is_alike = self.eqns[chain[-1]].outvars[0].aval == acc.aval
        if not (is_ready and is_alike and self._saves_traffic(chain, epilogue, acc)):
            return None
        members = [*plain.members, chain[-1]]
        return plain._replace(members=members, epilogue=epilogue, first_reader=chain[0])

    def _is_view(self, index: int) -> bool:
        """Whether the equation only gives an input its shape, or widens it."""
        if self._name(index) not in _VIEWS or self._obstacle(index):
            return False
        eqn = self.eqns[index]
        source, result = eqn.invars[0].aval, eqn.outvars[0].aval
        widens = source.dtype in FLOATS and source.dtype.itemsize <= result.dtype.itemsize
        return widens or not isinstance(eqn.invars[0], Var)

    def _with_feeders(self, chain: Sequence[int], acc: Any) -> list[int]:
        """XLA would recompute these for the chain, and must not be made to store their results."""
        found, whole = set(chain), set[Var]()
        atoms = [atom for index in chain for atom in self.eqns[index].invars]
        # Stopping early leaves too many inputs, for which the chain is refused.
        while atoms and len(found) < MOST_STEPS and len(whole) <= _MOST_WHOLE_INPUTS:
            atom = atoms.pop()
            if atom is acc or (index := self._writer_of(atom)) in found:
                continue
            if index is not None and (
                self._is_view(index)
                or (self._is_element_wise(index, acc) and not self._is_stored(atom))
            ):
                found.add(index)
                atoms += self.eqns[index].invars
            elif _is_whole(atom, acc):
                whole.add(atom)
        return sorted(found)

    def _is_stored(self, var: Any) -> bool:
        """Whether XLA would write it to memory, and not fuse its making into each reader."""
        return any(
            index == self._end
            or self.eqns[index].primitive.name in _READS_FROM_MEMORY
            or (
                self.eqns[index].primitive in (lax.reshape_p, lax.transpose_p)
                and self._is_stored(self.eqns[index].outvars[0])
            )
            for index in self._readers[var]
        )

    def _saves_traffic(self, chain: Sequence[int], epilogue: Sequence[int], acc: Any) -> bool:
        result = self.eqns[chain[-1]].outvars[0]
        if result.aval.dtype not in FLOATS or result.aval.dtype.itemsize > acc.aval.dtype.itemsize:
            return False
        inputs = self.inputs_of(epilogue, acc)
        whole = sum(_is_whole(x, acc) for x in inputs)
        if whole > _MOST_WHOLE_INPUTS or any(x.aval.dtype not in FLOATS for x in inputs):
            return False
        return whole > 0 or self._is_stored(result)

    def inputs_of(self, epilogue: Sequence[int], acc: Any) -> list[Any]:
        read = (x for index in epilogue for x in self.eqns[index].invars if isinstance(x, Var))
        return [
            x for x in dict.fromkeys(read) if x is not acc and self._writer_of(x) not in epilogue
        ]

    def bare_region(self, index: int) -> Region:
        """The dot at this place, with the transposes around it and a cast to complex before it."""
        dot = self.eqns[index]
        a, b = dot.invars
        numbers = dot.params["dimension_numbers"]
        labels = Contraction.from_dimension_numbers(a.aval.ndim, b.aval.ndim, numbers)
        a, a_labels = self._untransposed(a, labels.a)
        b, b_labels = self._untransposed(b, labels.b)
        # One operand stays complex, as the result is.
        if a.aval.dtype == b.aval.dtype:
            if real := self._as_real(a, a_labels):
                a, a_labels = real
            elif real := self._as_real(b, b_labels):
                b, b_labels = real
        members, acc, order = [index], dot.outvars[0], labels.result
        while list(map(self._name, self._readers[acc])) == ["transpose"]:
            members += self._readers[acc]
            transpose = self.eqns[members[-1]]
            acc = transpose.outvars[0]
            order = tuple(order[axis] for axis in transpose.params["permutation"])
        return Region((a, b), Contraction(a_labels, b_labels, order), acc, members, [])

    def regions(self, index: int) -> Iterator[Region]:
        """Of the dot at this place, largest first. The last has no epilogue."""
        plain = self.bare_region(index)
        members, acc = plain.members, plain.acc
        if acc.aval.dtype not in FLOATS:
            yield plain
            return
        for chain in reversed(list(self._chains(acc))):
            epilogue = self._with_feeders(chain, acc)
            if self._saves_traffic(chain, epilogue, acc):
                yield plain._replace(members=members + chain, epilogue=epilogue)
        yield from filter(None, [self._saving_region(plain), plain])
