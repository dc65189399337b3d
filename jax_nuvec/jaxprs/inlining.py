"""Splices the bodies of plain calls into the jaxpr that makes them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, no_effects

from jax_nuvec.jaxprs.rewriting import as_call

_PLAIN_CALLS = "jit", "closed_call", "eval_jaxpr"
CUSTOM_CALLS = "custom_jvp_call", "custom_vjp_call"
TWINNED = "nuvec_twinned"
"""A call with a derivative rule. `as_call` hides its body, so that no epilogue takes it in."""


def substituted(atoms: Iterable[Any], names: dict[Var, Any]) -> list[Any]:
    return [names.get(x, x) if isinstance(x, Var) else x for x in atoms]


def _renamed(effect: Any, names: dict[Var, Any]) -> Any:
    """An effect on a Ref names the Ref's variable."""
    return (
        effect.replace(names[ref]) if (ref := getattr(effect, "input", None)) in names else effect
    )


def copied(eqn: JaxprEqn, names: dict[Var, Any]) -> JaxprEqn:
    """Reads its operands by `names`, to which it adds fresh variables for its results."""
    results = [type(x)(x.aval) for x in eqn.outvars]
    names.update(zip(eqn.outvars, results, strict=True))
    effects = frozenset(_renamed(x, names) for x in eqn.effects)
    return eqn.replace(substituted(eqn.invars, names), results, effects=effects)


def with_constants_as_arguments(jaxpr: Jaxpr) -> Jaxpr:
    arguments, debug_info = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info.with_unknown_names()
    return Jaxpr([], arguments, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, debug_info, jaxpr.is_high)


def is_annotated(eqn: JaxprEqn) -> bool:
    """Whether XLA is told where or how to run it. From jax 0.12, `compute_on` is a primitive."""
    return bool(eqn.ctx.xla_metadata or getattr(eqn.ctx, "compute_type", None))


def is_plain_call(eqn: JaxprEqn) -> bool:
    """Whether it is a call that means no more than its equations do."""
    if eqn.primitive.name not in _PLAIN_CALLS:
        return False
    params = eqn.params
    shardings = *params.get("in_shardings", ()), *params.get("out_shardings", ())
    layouts = *params.get("in_layouts", ()), *params.get("out_layouts", ())
    return not (
        any(isinstance(x, jax.sharding.Sharding) for x in shardings)
        or any(x is not None for x in layouts)
        or params.get("compiler_options_kvs")
        # This asks XLA to see the call as one operation.
        or getattr(params.get("inline"), "name", None) == "XLA_LATE"
        or is_annotated(eqn)
    )


def _body_to_splice(eqn: JaxprEqn, is_final: bool) -> Jaxpr | None:
    name, closed = as_call(eqn)
    closed = eqn.params["jaxpr"] if name == TWINNED else closed
    loses_rule = is_final and name in (*CUSTOM_CALLS, TWINNED) and not is_annotated(eqn)
    if (eqn.effects and not is_final) or not (loses_rule or is_plain_call(eqn)):
        return None
    body = getattr(closed, "jaxpr", closed)
    return None if body.constvars else body


def taken_out_of(call: JaxprEqn, eqn: JaxprEqn) -> JaxprEqn:
    """An equation of the call's body, with the scope and traceback that it had there."""
    outer, inner = call.source_info, eqn.source_info
    # JAX ends a traceback at the jit around it.
    first, second = inner.traceback, outer.traceback
    traceback = first + second if first and second else first or second
    names = outer.name_stack + inner.name_stack
    return eqn.replace(source_info=inner.replace(name_stack=names, traceback=traceback))


def _spliced(
    eqns: Sequence[JaxprEqn], body_of: Callable[[JaxprEqn], Jaxpr | None], names: dict[Var, Any]
) -> list[JaxprEqn]:
    """`names` gets what stands for each result of an inlined call."""
    spliced = []
    for eqn in eqns:
        if (operands := substituted(eqn.invars, names)) != list(eqn.invars):
            eqn = eqn.replace(operands)
        if (body := body_of(eqn)) is None:
            spliced.append(eqn)
            continue
        local = dict(zip(body.invars, eqn.invars, strict=True))
        copies = [taken_out_of(eqn, copied(x, local)) for x in body.eqns]
        spliced += _spliced(copies, body_of, names)
        results = substituted(substituted(body.outvars, local), names)
        names.update(zip(eqn.outvars, results, strict=True))
    return spliced


def inlined(
    jaxpr: Jaxpr, should_inline: Callable[[JaxprEqn], bool], *, is_final: bool = False
) -> Jaxpr:
    """Asks about each plain call, and about those in the bodies that it takes.

    The jaxpr's own arguments and results stay the same variables, so only its equations change.
    `is_final` says that it has no Refs and will not be differentiated. Calls with effects or with
    derivative rules then count too.
    """

    def body_of(eqn: JaxprEqn) -> Jaxpr | None:
        body = _body_to_splice(eqn, is_final)
        return body if body is not None and should_inline(eqn) else None

    names: dict[Var, Any] = {}
    eqns = _spliced(jaxpr.eqns, body_of, names)
    return jaxpr if eqns == list(jaxpr.eqns) else with_results_restored(jaxpr, eqns, names)


def without_identities(jaxpr: Jaxpr, is_identity: Callable[[JaxprEqn], bool]) -> Jaxpr:
    """Only its equations change."""
    names: dict[Var, Any] = {}
    eqns = []
    for eqn in jaxpr.eqns:
        operands = substituted(eqn.invars, names)
        if is_identity(eqn):
            names.update(zip(eqn.outvars, operands, strict=True))
        else:
            eqns.append(eqn.replace(operands))
    return with_results_restored(jaxpr, eqns, names) if names else jaxpr


def with_results_restored(jaxpr: Jaxpr, eqns: list[JaxprEqn], names: dict[Var, Any]) -> Jaxpr:
    """With new equations, in which `names` stand for the results of those that are gone."""
    results = dict.fromkeys(x for x in jaxpr.outvars if isinstance(x, Var))
    fresh = {x for eqn in eqns for x in eqn.outvars} - results.keys()
    restored: dict[Var, Any] = {}
    for call in jaxpr.eqns:
        for result in (x for x in call.outvars if x in results and x in names):
            if isinstance(value := names[result], Var) and value in fresh and value not in restored:
                restored[value] = result
            else:
                eqns.append(call.replace([value], [result], lax.copy_p, {}, no_effects))
    for index, eqn in enumerate(eqns):
        if any(isinstance(x, Var) and x in restored for x in (*eqn.invars, *eqn.outvars)):
            operands = substituted(eqn.invars, restored)
            eqns[index] = eqn.replace(operands, substituted(eqn.outvars, restored))
    return jaxpr.replace(eqns=eqns)
