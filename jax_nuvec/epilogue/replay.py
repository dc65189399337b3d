"""Evaluates a user's jaxpr on another mesh, or with more varying axes, than it was traced with.

`eval_jaxpr` cannot: equations name their mesh, and hold the casts that their operands needed. Nor
can the function be called again there, since what it closes over has the first mesh's types.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.sharding import NamedSharding

from jax_nuvec.epilogue.evaluation import cotangents_of, tangent_of, vary_like, vary_over
from jax_nuvec.jaxprs.rewriting import as_call

_PLACEMENTS = "reshard", "sharding_constraint"
_CONTROL_FLOW = {"cond": ["branches"], "scan": ["jaxpr"], "while": ["cond_jaxpr", "body_jaxpr"]}


def replay(jaxpr: Jaxpr, consts: Sequence[Any], *arguments: Any) -> list[jax.Array]:
    """Shardings on another mesh are dropped. The results vary as any argument does."""
    given = vary_like([*consts, *arguments])
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))
    mesh = jax.sharding.get_abstract_mesh()

    def read(atoms: Sequence[Any]) -> list[jax.Array]:
        return vary_like([x.val if isinstance(x, Literal) else values[x] for x in atoms], *given)

    for eqn in jaxpr.eqns:
        operands = read(eqn.invars)
        with eqn.ctx.manager, jax.sharding.use_abstract_mesh(mesh):
            values.update(zip(eqn.outvars, _step(eqn, operands), strict=True))
    return read(jaxpr.outvars)


def evaluate_jaxpr(jaxpr: Any, consts: Sequence[Any], *arguments: Any) -> list[jax.Array]:
    """Replays it only if an argument varies over axes that it did not as it was traced."""
    pairs = zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *arguments), strict=True)
    are_alike = all(_varying(jax.typeof(x)) <= _varying(var.aval) for var, x in pairs)
    return (jax.core.eval_jaxpr if are_alike else replay)(jaxpr, consts, *arguments)


def _varying(aval: Any) -> frozenset[Any]:
    return aval.manual_axis_type.varying


def _replay_closed(closed: Any, *arguments: Any) -> list[jax.Array]:
    return replay(getattr(closed, "jaxpr", closed), getattr(closed, "consts", ()), *arguments)


def _step(eqn: JaxprEqn, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    name, body = as_call(eqn)
    mesh = jax.sharding.get_abstract_mesh()
    shardings = {key: x for key, x in eqn.params.items() if isinstance(x, NamedSharding)}
    dropped = [key for key, x in shardings.items() if x.mesh.abstract_mesh != mesh]
    if dropped and name in _PLACEMENTS:
        return operands
    if name == "pvary":
        return [vary_over(x, eqn.params["axes"]) for x in operands]
    if name == "custom_jvp_call":
        return _Rule(eqn, body).with_jvp()(*operands)
    if name == "custom_vjp_call":
        return _Rule(eqn, body).with_vjp()(*operands)
    if body:
        return _replay_closed(body, *operands)
    params = {**eqn.params, **dict.fromkeys(dropped)}
    for key in _CONTROL_FLOW.get(name, ()):
        params[key] = jax.tree.map(functools.partial(_retraced, operands[0]), params[key])
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return results if eqn.primitive.multiple_results else [results]


def _retraced(operand: jax.Array, closed: Any) -> ClosedJaxpr:
    """The body of a loop or a branch, for arguments that are placed as `operand` is."""
    types = (replicated(operand, x.shape, x.dtype, x.weak_type) for x in closed.in_avals)
    return jax.make_jaxpr(functools.partial(_replay_closed, closed))(*types)


def replicated(like: jax.Array, shape: Sequence[Any], dtype: Any, weak_type: bool = False) -> Any:
    """An unsharded type with the mesh and the varying axes of `like`."""
    aval = jax.typeof(like)
    sharding = aval.sharding.update(spec=jax.P())
    return aval.update(shape=tuple(shape), dtype=dtype, weak_type=weak_type, sharding=sharding)


def _floats(values: Sequence[Any]) -> list[int]:
    return [i for i, x in enumerate(values) if jnp.issubdtype(x.dtype, jnp.inexact)]


class _Rule:
    """A call with its own derivative rule, which is traced on the call's mesh and replayed."""

    def __init__(self, eqn: Any, body: Any) -> None:
        self.eqn, self.body = eqn, body
        self.types, self.result_types = ([x.aval for x in xs] for xs in (eqn.invars, eqn.outvars))
        # JAX does not differentiate such a call by what it closes over.
        self.moving = [i for i in _floats(self.types) if i >= eqn.params.get("num_consts", 0)]

    def _original(self, *operands: jax.Array) -> list[jax.Array]:
        eqn, invars = self.eqn, list(map(Var, self.types))
        info = getattr(self.body, "jaxpr", self.body).debug_info.with_unknown_names()
        call = Jaxpr([], invars, eqn.outvars, [eqn.replace(invars=invars)], eqn.effects, info)
        results = jax.core.eval_jaxpr(call, [], *operands)
        return [results[i] for i in _floats(results)]

    def _apply(
        self, rule: Callable[..., Any], types: Sequence[Any], *arguments: jax.Array
    ) -> list[jax.Array]:
        with self.eqn.ctx.manager:
            traced = jax.make_jaxpr(rule)(self.types, types)
        return _replay_closed(traced, *arguments)

    def with_jvp(self) -> Callable[..., list[jax.Array]]:
        call = jax.custom_jvp(lambda *x: _replay_closed(self.body, *x))

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            return tangent_of(
                self._original, primals, dict(zip(self.moving, tangents, strict=True))
            )

        @call.defjvp
        def _(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            results, types = call(*primals), [self.types[i] for i in self.moving]
            found = self._apply(rule, types, *primals, *(tangents[i] for i in self.moving))
            by_place = dict(zip(_floats(results), found, strict=True))
            return results, [
                by_place[i] if i in by_place else np.zeros(x.shape, jax.dtypes.float0)
                for i, x in enumerate(results)
            ]

        return call

    def with_vjp(self) -> Callable[..., list[jax.Array]]:
        call = jax.custom_vjp(lambda *x: _replay_closed(self.body, *x))
        floats = _floats(self.result_types)

        def rule(primals: Sequence[Any], cotangents: Sequence[Any]) -> Any:
            return cotangents_of(self._original, primals, self.moving, cotangents)

        def backward(primals: Sequence[Any], cotangents: Sequence[Any]) -> Any:
            types = [self.result_types[i] for i in floats]
            found = self._apply(rule, types, *primals, *(cotangents[i] for i in floats))
            return tuple(map(dict(zip(self.moving, found, strict=True)).get, range(len(primals))))

        call.defvjp(lambda *x: (call(*x), x), backward)
        return call
