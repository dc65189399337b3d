"""Finds the products whose result is symmetric or Hermitian, through calls, branches and loops.

Nothing is followed into or out of any other jaxpr. A derivative rule has other arguments than its
function and may give other results, and a shard of a symmetric array is not symmetric.
"""

import collections
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import Jaxpr, Var

from jax_nuvec.gemm.problem import Symmetry
from jax_nuvec.jaxprs.rewriting import as_call, jaxprs_in
from jax_nuvec.transforms.accelerate import factors
from jax_nuvec.transforms.accelerate.factors import Swap, Term
from jax_nuvec.transforms.accelerate.terms import Terms, contraction_of

Known = tuple[tuple[Var, Term], ...]
"""By the arguments' own variables, so it says nothing about another jaxpr of the same equation."""

_CALLS = "jit", "remat2", "closed_call", "eval_jaxpr"
# A loop whose carries have not settled by then is assumed to carry nothing symmetric.
_MOST_PASSES = 3


class Findings(NamedTuple):
    products: dict[int, Symmetry]
    """By their places among the equations."""
    inside: dict[tuple[Var, ...], Known]
    """By an equation's results, for its jaxprs. Only where a product in them may depend on it."""
    results: list[Term]


_found: weakref.WeakKeyDictionary[Jaxpr, dict[Known, Findings]] = weakref.WeakKeyDictionary()


def _renumbered(terms: Sequence[Term], new: Callable[[int], int]) -> list[Term]:
    return [
        tuple(x._replace(source=x.source._replace(number=new(x.source.number))) for x in term)
        for term in terms
    ]


def _enter(terms: Terms, body: Jaxpr, arguments: Sequence[Term]) -> tuple[Known, list[Term]]:
    """What the body's products need to know, and its results as the caller's terms."""
    # Numbered from 0, so that like calls share their findings.
    inner: dict[int, int] = collections.defaultdict(itertools.count().__next__)
    known = tuple(zip(body.invars, _renumbered(arguments, inner.__getitem__), strict=True))
    found = symmetries_in(body, known)
    outer = collections.defaultdict(
        terms.numbers.__next__, {new: old for old, new in inner.items()}
    )
    # Distinct arrays with no symmetry, as the body assumes when it is told nothing.
    is_plain = len(inner) == len(known) and all(
        term == factors.whole(number, var.aval, factors.long_axes(var.aval), ())
        for number, (var, term) in enumerate(known)
    )
    is_needed = (found.products or found.inside) and not is_plain
    return known if is_needed else (), _renumbered(found.results, outer.__getitem__)


def _symmetries(values: Sequence[Term], atoms: Sequence[Any]) -> list[frozenset[Swap]]:
    return [factors.symmetries_of(x, atom.aval) for x, atom in zip(values, atoms, strict=False)]


def _follow_call(terms: Terms, eqn: Any, body: Jaxpr) -> Known:
    known, results = _enter(terms, body, [terms[x] for x in eqn.invars])
    for var, term in zip(eqn.outvars, results, strict=True):
        terms[var] = term
    return known


def _follow_branches(terms: Terms, eqn: Any) -> Known:
    arguments = [terms[x] for x in eqn.invars[1:]]
    entered = [_enter(terms, body, arguments) for body in jaxprs_in(eqn.params["branches"])]
    each = (_symmetries(results, eqn.outvars) for _, results in entered)
    for var, *symmetries in zip(eqn.outvars, *each, strict=True):
        terms[var] = terms.new(var.aval, frozenset.intersection(*symmetries))
    return tuple(pair for known, _ in entered for pair in known)


def _follow_loop(
    terms: Terms, eqn: Any, body: Jaxpr, constants: Sequence[Any], carries: Sequence[Any]
) -> Known:
    """A carry has the symmetries that it starts with and that the body then keeps."""
    fixed = [terms[x] for x in constants]
    slices = [terms.new(x.aval) for x in body.invars[len(constants) + len(carries) :]]
    assumed = _symmetries([terms[x] for x in carries], carries)
    for passes in itertools.count(1):
        carried = [terms.new(x.aval, swaps) for x, swaps in zip(carries, assumed, strict=True)]
        known, results = _enter(terms, body, [*fixed, *carried, *slices])
        kept = [x & y for x, y in zip(assumed, _symmetries(results, carries), strict=True)]
        if kept == assumed:
            break
        assumed = kept if passes < _MOST_PASSES else [frozenset()] * len(carries)
    for var, swaps in zip(eqn.outvars, assumed, strict=False):
        terms[var] = terms.new(var.aval, swaps)
    return known


def _follow_while(terms: Terms, eqn: Any) -> Known:
    (body,), start = jaxprs_in(eqn.params["body_jaxpr"]), eqn.params["cond_nconsts"]
    end = start + eqn.params["body_nconsts"]
    return _follow_loop(terms, eqn, body, eqn.invars[start:end], eqn.invars[end:])


def _follow_scan(terms: Terms, eqn: Any) -> Known:
    (body,) = jaxprs_in(eqn.params["jaxpr"])
    if not all(hasattr(x.aval, "ndim") for x in (*eqn.invars, *eqn.outvars)):
        return ()

    # The parameters that count them differ between versions of JAX.
    def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(x.aval.ndim == y.aval.ndim for x, y in zip(outer, inner, strict=True))

    end = count_unstacked(eqn.invars, body.invars)
    start = end - count_unstacked(eqn.outvars, body.outvars)
    return _follow_loop(terms, eqn, body, eqn.invars[:start], eqn.invars[start:end])


_CONTROL_FLOW = {"cond": _follow_branches, "while": _follow_while, "scan": _follow_scan}


def _symmetry_of(terms: Terms, dot: Any) -> Symmetry | None:
    labels, shape = contraction_of(dot), dot.outvars[0].aval.shape
    if len(labels.a_only) != 1 or len(labels.b_only) != 1 or not shape[-2] == shape[-1] != 1:
        return None
    if (summand := terms.summand(dot)) is not None:
        for symmetry in Symmetry.SYMMETRIC, Symmetry.HERMITIAN:
            swap = Swap(len(shape) - 2, len(shape) - 1, symmetry is Symmetry.HERMITIAN)
            if factors.is_unchanged([summand], swap):
                return symmetry
    return None


def _follow(jaxpr: Jaxpr, known: Known) -> Findings:
    terms, products, inside = Terms(dict(known)), {}, {}
    for index, eqn in enumerate(jaxpr.eqns):
        (name, body), needed = as_call(eqn), Known()
        if name in _CONTROL_FLOW:
            needed = _CONTROL_FLOW[name](terms, eqn)
        elif name in _CALLS and body:
            needed = _follow_call(terms, eqn, next(jaxprs_in(body)))
        else:
            terms.follow(eqn)
        if needed and eqn.outvars:
            inside[tuple(eqn.outvars)] = needed
        if eqn.primitive is lax.dot_general_p and (symmetry := _symmetry_of(terms, eqn)):
            products[index] = symmetry
    return Findings(products, inside, [terms[x] for x in jaxpr.outvars])


def symmetries_in(jaxpr: Jaxpr, known: Known) -> Findings:
    found = _found.setdefault(jaxpr, {})
    if known not in found:
        found[known] = _follow(jaxpr, known)
    return found[known]
