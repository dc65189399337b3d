"""Rewrites a function's jaxpr and all that its equations hold, derivative rules included.

No primitive is known by its parameters' names. A parameter is entered by its type: a jaxpr, a
traced function, a rule that JAX calls later, a hijax primitive, or a tuple of those.
"""

import contextlib
import copy
import functools
import types
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
from jax.experimental import hijax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jax_nuvec.jaxprs.eager import checking_only_results, sending_constants
from jax_nuvec.jaxprs.wrapping import split_arrays

_HiPrimitive = getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive  # type: ignore[attr-defined]
_FUNCTIONS = types.FunctionType, types.MethodType, functools.partial
# A custom call cannot stand in a Pallas kernel, nor in the scalar function of a reduction.
_CLOSED = (
    *("pallas_call", "core_map", "mpmd_map", "custom_partitioning"),
    *("reduce", "scatter", "select_and_scatter"),
)
_BODIES = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_HIJAX_CALLS = {
    "RematTraced": "remat2",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
}


# JAX keys its compiled programs by a jaxpr's identity. None stands for the jaxpr itself.
_rewritten: weakref.WeakKeyDictionary[Any, dict["Rewriter", Any]] = weakref.WeakKeyDictionary()


class Rewriter(ABC):
    """Equal rewriters share their results."""

    @abstractmethod
    def equations(self, jaxpr: Jaxpr) -> Iterable[tuple[JaxprEqn, "Rewriter"]]:
        """The jaxpr's new equations, each with the rewriter of what it holds."""

    def rewrite(self, jaxpr: Any) -> Any:
        """Returns the jaxpr itself if nothing in it changes."""
        known = _rewritten.setdefault(jaxpr, {})
        if self not in known:
            new = self.rewrite_afresh(jaxpr)
            known[self] = None if new is jaxpr else new
        return known[self] or jaxpr

    def rewrite_afresh(self, jaxpr: Any) -> Any:
        # Before jax 0.11, a closed jaxpr wraps an open one.
        if (inner := getattr(jaxpr, "jaxpr", jaxpr)) is not jaxpr:
            new = self.rewrite(inner)
            return jaxpr if new is inner else jaxpr.replace(jaxpr=new)
        eqns = [_enter_equation(rewriter, eqn) for eqn, rewriter in self.equations(jaxpr)]
        if eqns == list(jaxpr.eqns):
            return jaxpr
        # Under JAX's opt-in modes a new equation may be hijax, which JAX expands only if told.
        return jaxpr.replace(eqns=eqns, is_high=jaxpr.is_high or any(map(_is_high, eqns)))

    def trace(self, fn: Callable[..., Any], *arrays: Any) -> ClosedJaxpr:
        """The rewritten jaxpr of a function or a rule."""
        return self.rewrite(jax.make_jaxpr(fn)(*arrays))

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which functions and rules are called."""
        return contextlib.nullcontext()

    def policy(self, policy: Callable[..., Any]) -> Callable[..., Any]:
        """What a checkpoint's policy becomes."""
        return policy

    def call(
        self, fn: Callable[[Any], Any], argument: Any, evaluate: Any = jax.core.eval_jaxpr
    ) -> Any:
        """Traces the arrays of the argument and the result. Their other leaves pass as they are."""
        arrays, rebuild_argument = split_arrays(argument)
        rebuilders = []

        def flat(*traced: jax.Array) -> list[Any]:
            with self.tracing():
                results, rebuild_result = split_arrays(fn(rebuild_argument(traced)))
            rebuilders.append(rebuild_result)
            return results

        closed = self.trace(flat, *arrays)
        run = functools.partial(evaluate, closed.jaxpr, closed.consts, *arrays)
        with sending_constants():
            return rebuilders[0](checking_only_results("accelerate", run))


def _is_high(eqn: JaxprEqn) -> bool:
    return eqn.primitive.is_high(*(x.aval for x in eqn.invars), **eqn.params)


def parameters_of(eqn: JaxprEqn) -> Mapping[str, Any]:
    """A hijax primitive keeps its own."""
    held = (x.params for x in eqn.params.values() if isinstance(x, _HiPrimitive))
    return next(held, eqn.params)


def as_call(eqn: Any) -> tuple[str, Any]:
    """The primitive's name, and the jaxpr that it calls once on its operands, or None.

    Under JAX's opt-in modes some calls are hijax primitives, which get their usual names here.
    """
    if (name := eqn.primitive.name) != "call_hi_primitive":
        return name, eqn.params[_BODIES[name]] if name in _BODIES else None
    (primitive,), body = eqn.params.values(), next(jaxprs_in(eqn.params), None)
    usual_name = _HIJAX_CALLS.get(type(primitive).__name__)
    is_plain = usual_name and body and not body.constvars and len(body.invars) == len(eqn.invars)
    return (str(usual_name), body) if is_plain else (name, None)


def _is_tuple_of_jaxprs(value: Any) -> bool:
    """Among other things, as in Equinox's static leaves, a jaxpr is data that may be compared."""
    is_tuple = isinstance(value, tuple | list)
    return is_tuple and all(x is None or isinstance(x, Jaxpr | ClosedJaxpr) for x in value)


def jaxprs_in(value: Any) -> Iterator[Jaxpr]:
    """Those that an equation's parameters hold now, without calling a rule."""
    if isinstance(value, Jaxpr | ClosedJaxpr | jax.stages.Traced):
        inner: Any = getattr(value, "jaxpr", value)
        yield getattr(inner, "jaxpr", inner)
    elif isinstance(value, _HiPrimitive):
        yield from jaxprs_in(value.params)
    elif isinstance(value, dict) or _is_tuple_of_jaxprs(value):
        for item in value.values() if isinstance(value, dict) else value:
            yield from jaxprs_in(item)


def holding(is_sought: Callable[[JaxprEqn], bool]) -> Callable[[JaxprEqn], bool]:
    """A test of whether an equation is such a one, or holds one at any depth."""
    known: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()

    def is_in(body: Jaxpr) -> bool:
        if body not in known:
            known[body] = any(map(holds, body.eqns))
        return known[body]

    def holds(eqn: JaxprEqn) -> bool:
        return is_sought(eqn) or any(map(is_in, jaxprs_in(eqn.params)))

    return holds


def _map_items(function: Callable[[Any], Any], value: Any) -> Any:
    """Through tuples and lists. Returns the value itself if nothing in it changes."""
    if not isinstance(value, tuple | list):
        return function(value)
    items = [_map_items(function, item) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return value._make(items) if hasattr(value, "_make") else type(value)(items)


def _enter_rule(rewriter: Rewriter, rule: Callable[..., Any]) -> Callable[..., Any]:
    """A rule works on arrays, or returns a jaxpr that it has traced."""

    def enter_jaxpr(value: Any) -> Any:
        return rewriter.rewrite(value) if isinstance(value, Jaxpr | ClosedJaxpr) else value

    def entered(*args: Any, **kwargs: Any) -> Any:
        result = rewriter.call(lambda given: rule(*given[0], **given[1]), (args, kwargs))
        return _map_items(enter_jaxpr, result)

    return functools.wraps(rule)(entered)


def _enter_hijax(rewriter: Rewriter, primitive: Any) -> Any:
    entered = copy.copy(primitive)
    entered.params = _enter_parameters(rewriter, primitive.params)
    vars(entered).update(entered.params)
    if entered.params is primitive.params:
        # Its code is in its class. The entry keeps JAX's caches from confusing the two.
        entered.expand = _enter_rule(rewriter, primitive.expand)
        entered.params = {**primitive.params, "_rewriter": rewriter}
    return entered


def _is_function(value: Any) -> bool:
    return isinstance(value, _FUNCTIONS) or hasattr(value, "__wrapped__")


def _enter(rewriter: Rewriter, value: Any) -> Any:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return rewriter.rewrite(value)
    if _is_tuple_of_jaxprs(value) or (type(value) is tuple and all(map(_is_function, value))):
        return _map_items(functools.partial(_enter, rewriter), value)
    if isinstance(value, _HiPrimitive):
        return _enter_hijax(rewriter, value)
    if isinstance(value, jax.stages.Traced):
        args, kwargs = value.in_avals
        return jax.jit(_enter_rule(rewriter, value.__call__)).trace(*args, **kwargs)
    if isinstance(value, linear_util.WrappedFun):
        rule = _enter_rule(rewriter, value.call_wrapped)
        return linear_util.wrap_init(rule, debug_info=value.debug_info)
    return _enter_rule(rewriter, value) if _is_function(value) else value


def _enter_parameters(rewriter: Rewriter, params: Any) -> Any:
    """Returns `params` itself if nothing changes."""
    entered = {
        name: rewriter.policy(value)
        if name == "policy" and value is not None
        else _enter(rewriter, value)
        for name, value in params.items()
    }
    return params if all(entered[name] is value for name, value in params.items()) else entered


def _inside_shard_map(params: Mapping[str, Any], compute: Callable[[], Any]) -> Any:
    """Only there does tracing know the mesh's axes, and along which of them a value varies."""
    results = []
    enter = jax.shard_map(
        lambda: results.append(compute()),
        mesh=params["mesh"],
        in_specs=(),
        out_specs=None,
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    jax.make_jaxpr(enter)()
    return results[0]


def _may_enter(eqn: JaxprEqn) -> bool:
    """A function with no jaxpr or rule beside it, such as a host callback, is not JAX code."""
    if eqn.primitive.name.startswith(_CLOSED) or eqn.params.get("compute_type") == "device_host":
        return False
    has_rule = (isinstance(x, linear_util.WrappedFun | _HiPrimitive) for x in eqn.params.values())
    return any(has_rule) or next(jaxprs_in(dict(eqn.params)), None) is not None


def _enter_equation(rewriter: Rewriter, eqn: JaxprEqn) -> JaxprEqn:
    if not _may_enter(eqn):
        return eqn
    name, enter = eqn.primitive.name, functools.partial(_enter_parameters, rewriter, eqn.params)
    with eqn.ctx.manager:
        params = _inside_shard_map(eqn.params, enter) if name == "shard_map" else enter()
    return eqn if params is eqn.params else eqn.replace(params=params)
