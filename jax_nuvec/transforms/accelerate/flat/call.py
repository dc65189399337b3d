"""A call that is flattened only as it is run or lowered.

Until then it holds the FP8 layers with their derivative rules. A transformation other than `vmap`
sees those equations as if there were no call.
"""

import functools
import sys
import traceback
import warnings
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_nuvec.epilogue.evaluation import of_chosen
from jax_nuvec.jaxprs.inlining import with_constants_as_arguments
from jax_nuvec.jaxprs.rewriting import holding
from jax_nuvec.ops.base.lowering import is_partitioned_by_xla
from jax_nuvec.transforms.accelerate.flat import flattened, holds_fp8, without_marks

# JAX exports none of these types.
_TRACES_THAT_KEEP_THE_CALL = "EvalTrace", "DynamicJaxprTrace", "BatchTrace"


def _are_arrays(atoms: Sequence[Any]) -> bool:
    return all(isinstance(x.aval, jax.core.ShapedArray) for x in atoms)


_holds_ref = holding(lambda eqn: any(isinstance(x.aval, jax.ref.AbstractRef) for x in eqn.invars))


def _checkify_callers() -> list[str]:
    """The names of `checkify`'s functions on the stack. It has no trace, and takes no rules."""
    if (module := sys.modules.get("jax.experimental.checkify")) is None:
        return []
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    name = module.checkify.__module__
    return [x.f_code.co_name for x in frames if x.f_globals.get("__name__") == name]


def may_flatten(jaxpr: Jaxpr) -> bool:
    """JAX discharges Refs and checks, and takes hijax values apart, only in calls of its own."""
    if _checkify_callers() or any(type(x).__name__ == "ErrorEffect" for x in jaxpr.effects):
        return False
    atoms = *jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars
    return _are_arrays(atoms) and not any(map(_holds_ref, jaxpr.eqns))


def call_flat(jaxpr: Jaxpr, consts: Sequence[Any], *arrays: Any) -> list[Any]:
    """As `eval_jaxpr`."""
    if not (any(map(holds_fp8, jaxpr.eqns)) and may_flatten(jaxpr)):
        return jax.core.eval_jaxpr(jaxpr, consts, *arrays)
    return _call_p.bind(*consts, *arrays, jaxpr=with_constants_as_arguments(jaxpr))


def with_flat_body(eqn: JaxprEqn) -> JaxprEqn:
    """For one who wants to see where each quantisation runs. Other equations stay as they are."""
    if eqn.primitive is not _call_p:
        return eqn
    return eqn.replace(params={"jaxpr": flattened(eqn.params["jaxpr"])})


def _evaluate(jaxpr: Jaxpr, *operands: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, (), *operands)


def _run(*operands: Any, jaxpr: Jaxpr) -> list[Any]:
    return _evaluate(without_marks(flattened(jaxpr)), *operands)


class _Call(Primitive):
    multiple_results = True

    def bind_with_trace(self, trace: Any, operands: Any, avals: Any, params: Any, /) -> Any:
        if _checkify_callers()[:1] == ["default_checkify_rule"]:
            warnings.warn(
                "checkify cannot look into accelerate(fn, fp8=...) in a jit that was traced before."
                " Put checkify inside accelerate, or inside the jit.",
                stacklevel=1,
            )
        if type(trace).__name__ in _TRACES_THAT_KEEP_THE_CALL:
            return super().bind_with_trace(trace, operands, avals, params)
        with jax.extend.core.set_current_trace(trace):
            return _evaluate(params["jaxpr"], *operands)

    def is_high(self, *_: Any, **params: Any) -> bool:
        return params["jaxpr"].is_high

    def to_lojax(self, *operands: Any, **params: Any) -> list[Any]:
        return _run(*operands, **params)


def _lower(ctx: Any, *operands: Any, jaxpr: Jaxpr) -> Any:
    flat = without_marks(flattened(jaxpr, passes_maxima=not is_partitioned_by_xla(ctx)))
    arguments: list[Any] = [ctx.module_context, flat, ctx.name_stack, ctx.tokens_in, (), *operands]
    results, tokens = mlir.jaxpr_subcomp(
        *arguments,
        dim_var_values=ctx.dim_var_values,
        const_lowering=ctx.const_lowering,
        outer_traceback=ctx.traceback,
    )
    ctx.set_tokens_out(tokens)
    return results


def _batch(axis_data: Any, operands: Sequence[Any], axes: Sequence[Any], *, jaxpr: Jaxpr) -> Any:
    are_mapped: list[bool] = []

    def apart(*example: Any) -> tuple[list[Any], list[Any]]:
        results = _evaluate(jaxpr, *example)
        are_mapped.extend(getattr(x, "batch_dim", None) is not None for x in results)
        pairs = list(zip(results, are_mapped, strict=True))
        return [x for x, y in pairs if y], [x for x, y in pairs if not y]

    names = {"axis_name": axis_data.name, "spmd_axis_name": axis_data.spmd_name}
    function = jax.vmap(apart, tuple(axes), (0, None), axis_size=axis_data.size, **names)
    closed = jax.make_jaxpr(function)(*operands)
    results = call_flat(closed.jaxpr, closed.consts, *operands)
    mapped, shared = iter(results), iter(results[sum(are_mapped) :])
    return [next(mapped if x else shared) for x in are_mapped], [
        0 if x else None for x in are_mapped
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: Jaxpr) -> list[Any]:
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    function = of_chosen(functools.partial(_evaluate, jaxpr), operands, linear)
    transposed = jax.linear_transpose(function, *(operands[i].aval for i in linear))
    found = dict(zip(linear, transposed(list(map(ad.instantiate_zeros, cotangents))), strict=True))
    return list(map(found.get, range(len(operands))))


def _prune(used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = rest[-1]  # From JAX 0.12 on, another argument comes before it.
    body, read = partial_eval.dce_jaxpr(eqn.params["jaxpr"], used)
    operands, results = list(compress(eqn.invars, read)), list(compress(eqn.outvars, used))
    pruned = eqn.replace(operands, results, params={"jaxpr": body}, effects=body.effects)
    return read, pruned if body.eqns or results else None


_call_p = _Call("nuvec_flat")
_call_p.def_impl(_run)
_call_p.def_effectful_abstract_eval(
    lambda *_, jaxpr: ([x.aval for x in jaxpr.outvars], jaxpr.effects)
)
# The products' rules look at the jaxprs around them, so JAX must not reuse what this one emits.
mlir.register_lowering(_call_p, _lower, cacheable=False)
batching.fancy_primitive_batchers[_call_p] = _batch
ad.primitive_transposes[_call_p] = _transpose
partial_eval.dce_rules[_call_p] = _prune
