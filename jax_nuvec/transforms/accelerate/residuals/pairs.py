"""Finds each forward `scan` or `jit` with its backward one, and divides their work anew."""

import collections
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_nuvec.jaxprs.calls import Call
from jax_nuvec.jaxprs.inlining import inlined
from jax_nuvec.jaxprs.rewriting import holding
from jax_nuvec.transforms.accelerate.residuals.choice import is_product, size_of
from jax_nuvec.transforms.accelerate.residuals.partition import (
    Divider,
    Partition,
    Program,
    Wiring,
    repartitioned,
)
from jax_nuvec.transforms.accelerate.residuals.recomputable import variables
from jax_nuvec.transforms.sites import Site

_is_heavy = holding(lambda eqn: is_product(eqn) or eqn.primitive is lax.scan_p)
# Layers that share their bodies go on sharing them, and so are rewritten and lowered once.
_partitions: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _kind(call: Call) -> Hashable:
    """The two calls of a pair are of one kind. JAX names a jit's derivative after it."""
    return call.is_scan, call.eqn.params["length" if call.is_scan else "name"]


def _may_pair(call: Call) -> bool:
    # The effects on a Ref name its place among the arguments.
    arguments = *call.body.constvars, *call.body.invars
    return all(isinstance(x.aval, jax.core.ShapedArray) for x in arguments) and _is_heavy(call.eqn)


def _wiring(
    forward: Call, backward: Call, is_private: Callable[[Any], bool], is_kept: Callable[[Any], bool]
) -> Wiring:
    outer = [*forward.eqn.invars, *forward.eqn.outvars]
    inner = [*forward.body.invars, *forward.body.outvars]
    arguments, consts, carries = len(forward.eqn.invars), forward.consts, forward.carries
    inputs = [*range(consts), *range(consts + carries, arguments)]
    outputs = range(arguments + carries, len(outer))

    places = {(outer[i], i < consts): i for i in (*inputs, *outputs) if isinstance(outer[i], Var)}
    sources: list[int | None] = []
    for j, (atom, var) in enumerate(zip(backward.eqn.invars, backward.body.invars, strict=True)):
        is_linked = isinstance(atom, Var) and not 0 <= j - backward.consts < backward.carries
        i = places.get((atom, j < backward.consts)) if is_linked else None
        sources.append(i if i is not None and inner[i].aval == var.aval else None)
    read_otherwise = {
        *variables([x for x, i in zip(backward.eqn.invars, sources, strict=True) if i is None])
    }
    residuals = {i for i in outputs if is_private(outer[i]) and outer[i] not in read_otherwise}

    length = forward.eqn.params.get("length")
    repeats = length if isinstance(length, int) and length else 1
    offered = [
        (i, 0 if is_kept(outer[i]) else -(-size_of(inner[i]) // (repeats if i < consts else 1)))
        for i in inputs
    ]
    offered += [(i, 0) for i in outputs if i not in residuals and is_kept(outer[i])]
    return Wiring(tuple(sources), frozenset(residuals), tuple(offered), consts)


def _partition(forward: Call, backward: Call, wiring: Wiring, divider: Divider) -> Partition | None:
    """With closed jaxprs. Calls that hold products stay, and are paired in their turn."""
    known = _partitions.setdefault(forward.closed_body, weakref.WeakKeyDictionary())
    known = known.setdefault(backward.closed_body, {})
    if (key := (wiring, divider)) not in known:
        first, second = (inlined(x.body, lambda x: not _is_heavy(x)) for x in (forward, backward))
        new = repartitioned(first, second, wiring, divider, _with_pairs_rewritten)
        known[key] = new and new._replace(
            forward=forward.closed_body.replace(jaxpr=new.forward),
            backward=backward.closed_body.replace(jaxpr=new.backward),
        )
    return known[key]


def _rewritten(
    forward: Call, backward: Call, wiring: Wiring, divider: Divider
) -> tuple[JaxprEqn, JaxprEqn] | None:
    if not (wiring.residuals or divider.shares_operands):
        return None
    if (new := _partition(forward, backward, wiring, divider.inside(forward, backward))) is None:
        return None
    operands = forward.eqn.invars
    results = enumerate(forward.eqn.outvars, len(operands))
    others = [x for i, x in results if i not in wiring.residuals]
    first = forward.replaced(new.forward, operands, others, forward.consts)

    places = [*first.invars, *first.outvars]
    sources = zip(backward.eqn.invars, wiring.sources, strict=True)
    operands = [
        *(places[i] for i in new.leading),
        *(x for x, i in sources if i not in wiring.residuals),
        *(places[i] for i in new.trailing),
    ]
    consts = len(new.leading) + backward.consts
    return first, backward.replaced(new.backward, operands, backward.eqn.outvars, consts)


def _with_pairs_rewritten(program: Program, divider: Divider) -> Sequence[JaxprEqn]:
    """Every equation keeps its place."""
    found = ((i, Call.of(eqn)) for i, eqn in enumerate(program.eqns))
    calls = {i: call for i, call in found if call and _may_pair(call)}
    if len(calls) < 2:
        return program.eqns
    eqns, boundary = list(program.eqns), program.boundary
    readers = collections.defaultdict(set)
    for index, eqn in enumerate(eqns):
        for var in variables(eqn.invars):
            readers[var].add(index)

    def partners(first: int, candidates: set[int]) -> list[int]:
        forward = calls[first]
        return [
            second
            for second in sorted(candidates & calls.keys())
            if _kind(forward) == _kind(calls[second])
            and (forward.is_scan or forward.body is not calls[second].body)
            and (first < second if boundary is None else first < boundary <= second)
        ]

    def later_readers(first: int) -> set[int]:
        """A backward call that reads only the forward call's operands has no residual."""
        found = {i for x in variables(eqns[first].invars) for i in readers[x]}
        return {i for i in found if boundary or Site().of(eqns[i]).phase == "backward"}

    def rewrite(first: int, second: int) -> None:
        forward, backward = calls[first], calls[second]
        results = set(forward.eqn.outvars)

        def is_private(var: Var) -> bool:
            return readers[var] == {second} and var not in program.results

        def is_kept(atom: Any) -> bool:
            if not isinstance(atom, Var) or atom in program.kept:
                return True
            # A result that anything reads is written anyway.
            start = first if atom in results else second if boundary is None else boundary
            return max(readers[atom], default=-1) >= start

        wiring = _wiring(forward, backward, is_private, is_kept)
        if pair := _rewritten(forward, backward, wiring, divider):
            for var in variables(backward.eqn.invars):
                readers[var].discard(second)
            for var in variables(pair[1].invars):
                readers[var].add(second)
            for index, eqn in zip((first, second), pair, strict=True):
                eqns[index], calls[index] = eqn, Call.of(eqn) or calls[index]

    for first in calls:
        sole = {min(readers[x]) for x in eqns[first].outvars if len(readers[x]) == 1}
        seconds = partners(first, sole)
        if divider.shares_operands and not seconds:
            seconds = partners(first, later_readers(first))
        for second in seconds:
            rewrite(first, second)
    return eqns


def with_pairs_divided(jaxpr: Jaxpr, divider: Divider) -> Jaxpr:
    """Only its equations change. Returns the jaxpr itself if no pair does."""
    results = {*variables(jaxpr.outvars)}
    kept = results.union(jaxpr.constvars, jaxpr.invars)
    eqns = _with_pairs_rewritten(Program(jaxpr.eqns, results, kept), divider)
    return jaxpr if list(eqns) == list(jaxpr.eqns) else jaxpr.replace(eqns=eqns)
