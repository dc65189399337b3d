"""An FP8 region with a twin, the same work without FP8, which gives its higher derivatives.

The region's value and first derivatives stay its own. Each pass of those has a twin in turn, which
reads the unquantised operands. No lowering reads them, so XLA drops them at first order.

It is a primitive because a `scan` or a transposition inlines a `custom_jvp`, and loses its rule.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_nuvec.epilogue.evaluation import jvp_of, of_chosen
from jax_nuvec.jaxprs.inlining import TWINNED, with_constants_as_arguments
from jax_nuvec.jaxprs.pruning import call_pruned
from jax_nuvec.ops.dot.derivative import transpose_of
from jax_nuvec.transforms.accelerate.holding import constant_p, held

Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class _Twin:
    function: Function
    """Of the equation's operands."""
    is_region: bool = False
    """Whether the body has a derivative of its own."""
    tangents: int = 0
    """In how many of the operands, the last ones, the body has a transpose of its own."""
    is_derivative: bool = False
    """Whether it gives tangents or cotangents."""

    def __repr__(self) -> str:
        return "without FP8"


def with_twin(in_fp8: Function, plain: Function, *operands: Any) -> list[jax.Array]:
    """The results of `in_fp8`, as a list. Its transpose and higher derivatives are `plain`'s."""
    # JAX calls the rules later, when what the functions close over may have changed.
    body, twin = (jaxpr_as_fun(jax.make_jaxpr(x)(*operands)) for x in (in_fp8, plain))
    return _bind(body, _Twin(twin, is_region=True), *operands)


def _bind(body: Function, twin: _Twin, *operands: Any) -> list[jax.Array]:
    """What the body closes over becomes operands, which the twin does not read."""
    closed = jax.make_jaxpr(body)(*operands)
    count, jaxpr = len(closed.consts), with_constants_as_arguments(closed.jaxpr)
    wider = replace(twin, function=lambda *x: twin.function(*x[count:]))
    return _twinned_p.bind(*closed.consts, *operands, jaxpr=jaxpr, twin=wider)


def _evaluate(*operands: Any, jaxpr: Jaxpr, **_: Any) -> list[jax.Array]:
    return jax.core.eval_jaxpr(jaxpr, (), *operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Jaxpr, twin: _Twin) -> Any:
    if not twin.is_region:
        results = _twinned_p.bind(*primals, jaxpr=jaxpr, twin=twin)
        return results, jvp_of(twin.function, primals, tangents)[1]
    count = len(primals)
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def linearized(function: Function, at: Sequence[Any]) -> Any:
        return jax.linearize(of_chosen(function, at, [*moving]), *(at[i] for i in moving))

    # An outer derivative or transposition goes through the twins, and must skip the FP8 steps.
    fixed = [constant_p.bind(x) for x in primals]
    results, linear = linearized(functools.partial(_evaluate, jaxpr=held(jaxpr)), fixed)
    # As JAX would, it differentiates the forward pass of an activation's own rule.
    of_results = _Twin(lambda *x: linearized(twin.function, x)[0])
    of_tangents = _Twin(
        lambda *x: linearized(twin.function, x[:count])[1](*x[count:]),
        tangents=len(moving),
        is_derivative=True,
    )
    return (
        _bind(lambda *_: results, of_results, *primals),
        _bind(lambda *x: linear(*x[count:]), of_tangents, *primals, *moving.values()),
    )


def _transpose(given: Sequence[Any], *operands: Any, jaxpr: Jaxpr, twin: _Twin) -> list[Any]:
    is_linear = [ad.is_undefined_primal(x) for x in operands]
    if all(isinstance(x, ad.Zero) for x in given):
        return [None] * len(operands)
    if any(is_linear[: len(operands) - twin.tangents]):
        return transpose_of(twin.function, given, operands)
    known = [i for i, x in enumerate(is_linear) if not x]
    blanks = [x if is_linear[i] else None for i, x in enumerate(operands)]

    def pull_back(function: Function, *arrays: Any) -> list[jax.Array]:
        transposed = functools.partial(transpose_of, function, arrays[len(known) :])
        found = of_chosen(lambda *x: transposed(x), blanks, known)(*arrays[: len(known)])
        return list(compress(found, is_linear))

    body = functools.partial(pull_back, functools.partial(_evaluate, jaxpr=jaxpr))
    arrays = *(operands[i] for i in known), *map(ad.instantiate_zeros, given)
    plain = _Twin(functools.partial(pull_back, twin.function), is_derivative=True)
    found = iter(_bind(functools.partial(call_pruned, body), plain, *arrays))
    return [next(found) if x else None for x in is_linear]


def _batch(
    axis_data: Any, operands: Sequence[Any], axes: Sequence[Any], *, jaxpr: Jaxpr, twin: _Twin
) -> Any:
    if all(axis is None for axis in axes):
        results = _twinned_p.bind(*operands, jaxpr=jaxpr, twin=twin)
        return results, [None] * len(results)
    names = {"axis_name": axis_data.name, "spmd_axis_name": axis_data.spmd_name}
    vmap: Function = functools.partial(jax.vmap, in_axes=tuple(axes), **names)
    body = vmap(functools.partial(_evaluate, jaxpr=jaxpr))
    results = _bind(body, replace(twin, function=vmap(twin.function)), *operands)
    return results, [0] * len(results)


def _prune(used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """It keeps every operand, since a derivative may still be taken."""
    eqn = rest[-1]  # From JAX 0.12 on, another argument comes before it.
    jaxpr, twin = eqn.params["jaxpr"], eqn.params["twin"]
    body = partial_eval.dce_jaxpr(jaxpr, used, instantiate=True)[0]
    if not (any(used) or body.eqns):
        return [False] * len(eqn.invars), None
    fewer = replace(twin, function=lambda *x: list(compress(twin.function(*x), used)))
    params = {"jaxpr": body, "twin": twin if all(used) else fewer}
    results = list(compress(eqn.outvars, used))
    return [True] * len(eqn.invars), eqn.replace(
        outvars=results, params=params, effects=body.effects
    )


def _partially_evaluate(trace: Any, *operands: Any, jaxpr: Jaxpr, twin: _Twin) -> list[Any]:
    """A derivative with an unknown residual is being transposed or differentiated, as its twin.

    As one equation it would make each result unknown, even one that reads no unknown operand.
    """
    residuals = operands[: len(operands) - twin.tangents]
    if twin.is_derivative and not all(x.is_known() for x in residuals):
        with jax.extend.core.set_current_trace(trace):
            return call_pruned(twin.function, *operands)
    return trace.default_process_primitive(_twinned_p, operands, {"jaxpr": jaxpr, "twin": twin})


class _Twinned(Primitive):
    multiple_results = True

    def is_high(self, *_: Any, **params: Any) -> bool:
        return params["jaxpr"].is_high

    def to_lojax(self, *operands: Any, **params: Any) -> list[Any]:
        return _evaluate(*operands, **params)


_twinned_p = _Twinned(TWINNED)
_twinned_p.def_impl(_evaluate)
_twinned_p.def_effectful_abstract_eval(
    lambda *_, jaxpr, twin: ([x.aval for x in jaxpr.outvars], jaxpr.effects)
)
mlir.register_lowering(_twinned_p, mlir.lower_fun(_evaluate), cacheable=False)
ad.primitive_jvps[_twinned_p] = _jvp
ad.primitive_transposes[_twinned_p] = _transpose
batching.fancy_primitive_batchers[_twinned_p] = _batch
partial_eval.dce_rules[_twinned_p] = _prune
partial_eval.custom_partial_eval_rules[_twinned_p] = _partially_evaluate
