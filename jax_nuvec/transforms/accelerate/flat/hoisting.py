"""Quantises a `scan`'s constants before the loop."""

import weakref
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_nuvec.jaxprs.calls import Call
from jax_nuvec.jaxprs.inlining import copied, substituted, taken_out_of
from jax_nuvec.transforms.accelerate.flat.merging import is_quantization
from jax_nuvec.transforms.accelerate.flat.moving import Movable


class _Split(NamedTuple):
    eqns: list[JaxprEqn]
    """Those to run before the loop."""
    copies: list[Var]
    closed_body: Any
    """It takes the copies first."""


# Outside `jit`, a loop is compiled again unless its body is the same object.
_splits: weakref.WeakKeyDictionary[Any, dict[int, _Split | None]] = weakref.WeakKeyDictionary()


def _split(scan: Call) -> _Split | None:
    body = scan.body
    movable = Movable(body.eqns, set(body.invars[: scan.consts]))
    # The loop may read a computed array too, and would then compute it a second time.
    chosen = [
        eqn
        for eqn in filter(is_quantization, movable.eqns)
        if not movable.writer([eqn, *movable.views_before(eqn)][-1].invars[0])
    ]
    if not chosen:
        return None
    copies = [x for eqn in chosen for x in eqn.outvars]
    # A variable that an equation drops cannot be an argument.
    arguments = [x if type(x) is Var else Var(x.aval) for x in copies]
    rest = body.replace(
        invars=[*arguments, *body.invars],
        eqns=[eqn for eqn in body.eqns if eqn not in chosen],
        debug_info=body.debug_info.with_unknown_names(),
    )
    return _Split(movable.with_sources(chosen), copies, scan.closed_body.replace(jaxpr=rest))


def _in_place_of(eqn: JaxprEqn) -> list[JaxprEqn]:
    if not ((scan := Call.of(eqn)) and scan.is_scan and scan.consts):
        return [eqn]
    known = _splits.setdefault(scan.closed_body, {})
    if scan.consts not in known:
        known[scan.consts] = _split(scan)
    if (split := known[scan.consts]) is None:
        return [eqn]
    names = dict(zip(scan.body.invars, eqn.invars, strict=True))
    before = [taken_out_of(eqn, copied(x, names)) for x in split.eqns]
    operands = [*substituted(split.copies, names), *eqn.invars]
    consts = len(split.copies) + scan.consts
    return [*before, scan.replaced(split.closed_body, operands, eqn.outvars, consts)]


def hoisted(jaxpr: Jaxpr) -> Jaxpr:
    """Only its equations change."""
    eqns = [new for eqn in jaxpr.eqns for new in _in_place_of(eqn)]
    return jaxpr if eqns == list(jaxpr.eqns) else jaxpr.replace(eqns=eqns)
