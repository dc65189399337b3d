"""Merges one jaxpr's equal quantisations into one pass, which makes the copies that are read."""

import collections
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_nuvec.jaxprs.inlining import substituted, with_results_restored
from jax_nuvec.jaxprs.numbering import Numbering
from jax_nuvec.ops.fp8.quantize.primitive import by_copy
from jax_nuvec.transforms.accelerate.residuals.recomputable import variables
from jax_nuvec.transforms.accelerate.sharing_mark import shared_p

_IDENTITIES = (shared_p.name,)


def is_quantization(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ("nuvec_quantize", "nuvec_quantize_rows")


def has_maxima(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "nuvec_quantize" and len(eqn.invars) > 1


def copies_of(eqn: JaxprEqn) -> dict[bool, Any]:
    """The variables of each copy's values and scales, by whether it is transposed."""
    return by_copy(eqn.outvars, eqn.params["how"])  # type: ignore[arg-type]


def equal_quantizations(eqns: Sequence[JaxprEqn]) -> list[list[JaxprEqn]]:
    """In order. The members of a group may differ in which copies they make, and in their notes."""
    numbering = Numbering(eqns, _IDENTITIES)
    groups = collections.defaultdict[Hashable, list[JaxprEqn]](list)
    for eqn in eqns:
        if is_quantization(eqn) and not has_maxima(eqn):
            how = eqn.params["how"]
            how = replace(how, copies=(), options=replace(how.options, notes=(), is_held=False))
            groups[eqn.primitive, how, eqn.ctx, *map(numbering.of, eqn.invars)].append(eqn)
    return list(groups.values())


def merged(jaxpr: Jaxpr) -> Jaxpr:
    """Only its equations change. The pass stands where the first of its group did."""
    read = set(variables([*(x for eqn in jaxpr.eqns for x in eqn.invars), *jaxpr.outvars]))
    names: dict[Var, Any] = {}
    passes: dict[JaxprEqn, JaxprEqn | None] = {}
    for first, *others in equal_quantizations(jaxpr.eqns):
        made: dict[bool, Sequence[Var]] = {}
        for eqn in first, *others:
            for is_transposed, stored in copies_of(eqn).items():
                if not read.isdisjoint(stored) and made.setdefault(is_transposed, stored) != stored:
                    names.update(zip(stored, made[is_transposed], strict=True))
        passes |= dict.fromkeys(others)
        if made != copies_of(first):
            how = replace(first.params["how"], copies=tuple(sorted(made)))
            results = [x for is_transposed in how.copies for x in made[is_transposed]]
            passes[first] = first.replace(outvars=results, params={"how": how}) if made else None
    if not passes:
        return jaxpr
    kept = filter(None, (passes.get(eqn, eqn) for eqn in jaxpr.eqns))
    eqns = [eqn.replace(substituted(eqn.invars, names)) for eqn in kept]
    return with_results_restored(jaxpr, eqns, names)
