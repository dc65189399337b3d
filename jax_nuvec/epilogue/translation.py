"""Translates the jaxpr of an element-wise function into formulas.

Work that does not depend on the accumulator, and that no kernel can do, is left to XLA: its result
becomes an input.
"""

# JAX annotates a variable's aval with a base class that has no shape or dtype.
# mypy: disable-error-code="attr-defined, union-attr"

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import partial_eval

from jax_nuvec.epilogue.evaluation import Epilogue, widened
from jax_nuvec.epilogue.formula import CUDA_TYPES, MUST_ROUND, Argument, Constant, Operation, Step
from jax_nuvec.epilogue.operations import OPERATIONS
from jax_nuvec.epilogue.replay import evaluate_jaxpr
from jax_nuvec.epilogue.rounding import rounded_p
from jax_nuvec.jaxprs.rewriting import as_call

MOST_INPUTS, MOST_STEPS, MOST_DEPTH = 8, 256, 100
FLOATS = np.dtype(jnp.float16), np.dtype(jnp.bfloat16), np.dtype(jnp.float32)

_RULES = {"custom_jvp_call", "custom_vjp_call", "stop_gradient"}
_COPIES = {"copy", "stage", "stop_gradient", "pvary", "broadcast_in_dim", "reshape", "squeeze"}

Atom = Var | Literal
Axes = tuple[int, ...]
"""For each axis of a value whose size is not 1, the accumulator's axis that it lies along."""


class Untranslatable(Exception):
    """Its text completes "XLA applies the epilogue, since"."""


def _long_axes(shape: Sequence[int]) -> Axes:
    return tuple(axis for axis, size in enumerate(shape) if size != 1)


def _operand_axes(eqn: JaxprEqn, operand: Atom, axes: Axes) -> Axes:
    if eqn.primitive.name in ("reshape", "squeeze"):
        return axes
    along = dict(zip(_long_axes(eqn.outvars[0].aval.shape), axes, strict=True))
    places = eqn.params.get("broadcast_dimensions", range(operand.aval.ndim))
    return tuple(along[places[axis]] for axis in _long_axes(operand.aval.shape))


def _moves_data(eqn: JaxprEqn) -> bool:
    if eqn.primitive is lax.reshape_p:
        before, after = ([n for n in x.aval.shape if n != 1] for x in (*eqn.invars, *eqn.outvars))
        return before != after or eqn.params["dimensions"] is not None
    places = list(eqn.params.get("broadcast_dimensions", ()))
    return places != sorted(places)


def places_literal(eqn: JaxprEqn) -> bool:
    """Where types name a mesh, JAX's derivative rules put their constants on it so."""
    if eqn.primitive.name != "reshard":
        return False
    return isinstance(eqn.invars[0], Literal) and not eqn.invars[0].aval.shape


def obstacle(eqn: JaxprEqn, wide: np.dtype = FLOATS[-1]) -> str | None:
    """What no kernel can do in this equation, if anything. `wide` is the accumulator's dtype."""
    (name, body), params = as_call(eqn), eqn.params
    if eqn.primitive is rounded_p:
        name = lax.convert_element_type_p.name
    placements = *params.get("in_shardings", ()), *params.get("out_shardings", ())
    if any(isinstance(x, jax.sharding.Sharding) for x in placements):
        return f"{name} with shardings"
    if body:
        inner = (obstacle(inner, wide) for inner in body.eqns)
        return next(filter(None, inner), None)
    if name in _COPIES or places_literal(eqn):
        return name if _moves_data(eqn) else None
    is_special = params.get("out_dtype") or isinstance(params.get("accuracy"), lax.Tolerance)
    if is_special or not any(name in table for table in OPERATIONS.values()):
        return name
    first, result = eqn.invars[0].aval, eqn.outvars[0].aval
    if eqn.primitive is lax.convert_element_type_p and first.weak_type and not first.shape:
        first = result  # A Python number, which may have 64 bits.
    for dtype in first.dtype, result.dtype:
        if dtype not in (*FLOATS, wide) and dtype.name not in CUDA_TYPES:
            return f"{name} on {dtype}"
    # A narrow float is held in more bits than its own.
    is_bitcast = eqn.primitive is lax.bitcast_convert_type_p
    if is_bitcast and {first.dtype.name, result.dtype.name} != {"float32", "int32"}:
        return f"{name} on {first.dtype}"
    table = OPERATIONS[CUDA_TYPES.get(first.dtype.name, "f32")]
    return None if name in table else f"{name} on {first.dtype}"


def _constant(value: Any, dtype: np.dtype) -> Constant:
    wide = widened(dtype)
    return Constant(np.asarray(value).astype(dtype).astype(wide).tobytes(), wide)


def _is_cast(step: Step, dtype: np.dtype) -> TypeGuard[Operation]:
    if not isinstance(step, Operation) or step.primitive is not lax.convert_element_type_p:
        return False
    return dict(step.params)["new_dtype"] == dtype


@dataclass(eq=False)
class _Scope:
    """A jaxpr, once for each time that it is called."""

    jaxpr: Any
    caller: "tuple[_Scope, JaxprEqn] | None" = None
    callees: "dict[Var, _Scope]" = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.producers = {var: eqn for eqn in self.jaxpr.eqns for var in eqn.outvars}
        values = getattr(self.jaxpr, "consts", ())
        self.jaxpr = getattr(self.jaxpr, "jaxpr", self.jaxpr)
        self.consts = dict(zip(self.jaxpr.constvars, values, strict=False))


class _Leaf(NamedTuple):
    scope: _Scope
    var: Var
    axes: Axes


class _Walk:
    """Lists the steps from a jaxpr's results back to its accumulators and inputs."""

    def __init__(self, jaxpr: Any, accs: int, keeps_names: bool) -> None:
        self.keeps_names, self.has_names = keeps_names, False
        self.top = _Scope(jaxpr)
        arguments = self.top.jaxpr.invars
        self.accs = {var: position for position, var in enumerate(arguments[:accs])}
        self.first_input = max(accs, 1)
        self.wide = widened(arguments[0].aval.dtype) if accs else FLOATS[-1]
        self.steps: dict[Step, int] = {}
        self.leaves: list[_Leaf] = []
        self.absorbed: set[Var] = set()
        self.has_rules = False
        self._visited: dict[tuple[_Scope, Var, Axes], int] = {}
        self._dependent = set(self.accs or (x for x in arguments if x.aval.dtype in FLOATS))
        for eqn in jaxpr.eqns:
            if any(isinstance(x, Var) and x in self._dependent for x in eqn.invars):
                self._dependent.update(eqn.outvars)

    def _add(self, step: Step) -> int:
        if isinstance(step, Operation):
            for operand in map(list(self.steps).__getitem__, step.operands):
                dtype = self.wide if isinstance(operand, Argument) else operand.dtype
                if dtype != self.wide and dtype.name not in CUDA_TYPES:
                    raise Untranslatable(f"no kernel has {step.primitive.name} on {dtype}")
        if len(self.steps) >= MOST_STEPS:
            raise Untranslatable(f"it has more than {MOST_STEPS} steps")
        return self.steps.setdefault(step, len(self.steps))

    def _convert(self, operand: int, dtype: np.dtype) -> int:
        step = list(self.steps)[operand]
        if dtype == (self.wide if isinstance(step, Argument) else step.dtype):
            return operand
        # NumPy and XLA differ on a float that is no integer's.
        if isinstance(step, Constant) and (
            jnp.issubdtype(dtype, jnp.inexact) or not jnp.issubdtype(step.dtype, jnp.inexact)
        ):
            return self._add(_constant(step.value, dtype))
        params = (("new_dtype", dtype),)
        return self._add(Operation(lax.convert_element_type_p, (operand,), params, widened(dtype)))

    def _round(self, operand: int, dtype: np.dtype) -> int:
        step = list(self.steps)[operand]
        if isinstance(step, Constant) or dtype == self.wide:
            return operand
        operands = step.operands if _is_cast(step, dtype) else (operand,)
        params = ("new_dtype", dtype), MUST_ROUND
        return self._add(Operation(lax.convert_element_type_p, operands, params, widened(dtype)))

    def _read(self, leaf: _Leaf) -> int:
        dtype = leaf.var.aval.dtype
        if dtype not in (*FLOATS, self.wide, np.bool_):
            raise Untranslatable(f"no kernel reads {dtype}")
        if len(self.leaves) == MOST_INPUTS:
            raise Untranslatable(f"it reads more than {MOST_INPUTS} arrays")
        index = self._add(Argument(self.first_input + len(self.leaves)))
        self.leaves.append(leaf)
        return self._convert(index, dtype) if dtype == np.bool_ else index

    def _absorbs(self, eqn: JaxprEqn) -> bool:
        is_name = self.keeps_names and eqn.primitive.name == "name"
        blocker = None if is_name else obstacle(eqn, self.wide)
        if eqn.outvars[0] not in self._dependent:
            read = (x.aval.dtype for x in eqn.invars if isinstance(x, Var))
            return not blocker and all(x in (*FLOATS, self.wide, np.bool_) for x in read)
        # Cast in the jaxpr, the accumulator could not also be cast before it.
        if blocker or eqn.primitive.name == "pvary":
            raise Untranslatable(f"no kernel has {blocker or eqn.primitive.name}")
        return True

    def visit(self, scope: _Scope, atom: Atom, axes: Axes, depth: int = 0) -> int:
        if isinstance(atom, Literal):
            return self._add(_constant(atom.val, atom.aval.dtype))
        if depth > MOST_DEPTH:
            raise Untranslatable(f"it is more than {MOST_DEPTH} steps deep")
        if (key := (scope, atom, axes)) not in self._visited:
            self._visited[key] = self._translate(scope, atom, axes, depth + 1)
        return self._visited[key]

    def _translate(self, scope: _Scope, var: Var, axes: Axes, depth: int) -> int:
        if var in self.accs and scope is self.top:
            return self._add(Argument(self.accs[var]))
        if scope.caller and var in scope.jaxpr.invars:
            outer, call = scope.caller
            return self.visit(outer, call.invars[scope.jaxpr.invars.index(var)], axes, depth)
        eqn = scope.producers.get(var)
        if eqn is None or (scope is self.top and not self._absorbs(eqn)):
            return self._read(_Leaf(scope, var, axes))
        name, body = as_call(eqn)
        self.has_names |= name == "name"
        self.has_rules |= name in _RULES or self.has_names
        if scope is self.top:
            self.absorbed.update(eqn.outvars)
        if body:
            callee = scope.callees.setdefault(eqn.outvars[0], _Scope(body, (scope, eqn)))
            return self.visit(callee, callee.jaxpr.outvars[eqn.outvars.index(var)], axes, depth)
        operands = [self.visit(scope, x, _operand_axes(eqn, x, axes), depth) for x in eqn.invars]
        if name in _COPIES or name == "name" or places_literal(eqn):
            return operands[0]
        if eqn.primitive is rounded_p:
            return self._round(operands[0], var.aval.dtype)
        if eqn.primitive is lax.convert_element_type_p:
            is_same = var.aval.dtype == eqn.invars[0].aval.dtype
            return operands[0] if is_same else self._convert(operands[0], var.aval.dtype)
        params = tuple(eqn.params.items())
        return self._add(Operation(eqn.primitive, tuple(operands), params, widened(var.aval.dtype)))


def _steps_behind(steps: Sequence[Step], result: int) -> tuple[Step, ...]:
    """Without the constants that were folded into others."""
    live = {result}
    for index in range(result, -1, -1):
        if index in live and isinstance(step := steps[index], Operation):
            live.update(step.operands)
    places = {old: new for new, old in enumerate(sorted(live))}
    return tuple(
        step._replace(operands=tuple(places[x] for x in step.operands))
        if isinstance(step, Operation)
        else step
        for step in map(steps.__getitem__, places)
    )


def sub_jaxpr(
    like: Jaxpr, invars: Sequence[Var], outvars: Sequence[Atom], eqns: Sequence[JaxprEqn]
) -> Jaxpr:
    """Of equations without effects, which need not all be used."""
    whole = Jaxpr([], invars, outvars, eqns, debug_info=like.debug_info.with_unknown_names())
    return partial_eval.dce_jaxpr(whole, True, instantiate=True)[0]


def _unrounded(steps: Sequence[Step], last: int, dtype: np.dtype) -> int:
    """The step before a last rounding, which the store does anyway."""
    if not _is_cast(step := steps[last], dtype):
        return last
    source = steps[step.operands[0]]
    return step.operands[0] if isinstance(source, Argument) or source.dtype == step.dtype else last


class Translation:
    """Of a jaxpr whose first arguments are `accs` accumulators. Raises `Untranslatable`.

    Without one, no work on a float argument is left to XLA. `keeps_names` is for a caller that
    differentiates the definition where a checkpoint's policy sees it, and admits `checkpoint_name`.
    """

    def __init__(self, closed: ClosedJaxpr, accs: int = 1, *, keeps_names: bool = False) -> None:
        if closed.effects:
            raise Untranslatable("it has side effects")
        self._closed, self._walk = closed, _Walk(closed, accs, keeps_names)
        walk, results = self._walk, closed.jaxpr.outvars
        lasts = [walk.visit(walk.top, x, _long_axes(x.aval.shape)) for x in results]
        self.shape = next(iter(walk.accs or results)).aval.shape
        if others := [x.aval.shape for x in results if x.aval.shape != self.shape]:
            raise Untranslatable(f"it changes the shape to {others[0]}")
        steps = list(walk.steps)
        self.formulas = tuple(
            _steps_behind(steps, _unrounded(steps, last, x.aval.dtype))
            for last, x in zip(lasts, results, strict=True)
        )
        self._last_casts = [
            x.aval.dtype if _is_cast(last, x.aval.dtype) and MUST_ROUND in last.params else None
            for last, x in zip(map(steps.__getitem__, lasts), results, strict=True)
        ]
        self.has_names = walk.has_names
        self.has_rules = walk.has_rules
        """Whether its derivatives can differ from the formulas'."""

    @property
    def epilogues(self) -> tuple[Epilogue, ...]:
        """One for each result."""
        definition = self.definition

        def of_one(place: int) -> Callable[..., jax.Array] | None:
            return definition and (lambda *arguments: definition(*arguments)[place])

        results, bias = enumerate(zip(self.formulas, self._last_casts, strict=True)), self._bias
        return tuple(Epilogue(formula, of_one(i), cast, bias) for i, (formula, cast) in results)

    @property
    def epilogue(self) -> Epilogue:
        return self.epilogues[0]

    @property
    def _bias(self) -> int | None:
        """The argument that is read only in a sum with the first accumulator, as that one is."""
        jaxpr = self._walk.top.jaxpr

        def first_step(var: Var) -> JaxprEqn | None:
            readers = [eqn for eqn in jaxpr.eqns if any(x is var for x in eqn.invars)]
            if len(readers) != 1 or any(x is var for x in jaxpr.outvars):
                return None
            (eqn,), result = readers, readers[0].outvars[0]
            is_widening = eqn.primitive is lax.convert_element_type_p and result.aval.dtype == "f4"
            is_view = is_widening or eqn.primitive.name in _COPIES - _RULES
            return first_step(result) if is_view else eqn

        adding = first_step(jaxpr.invars[0])
        if adding is None or adding.primitive is not lax.add_p:
            return None
        leaves = enumerate(self._walk.leaves, len(self._walk.accs))
        return next((i for i, leaf in leaves if first_step(leaf.var) is adding), None)

    @property
    def definition(self) -> Callable[..., list[jax.Array]] | None:
        """The function of the accumulators and the inputs, with its derivative rules."""
        walk, jaxpr = self._walk, self._closed.jaxpr
        eqns = [eqn for eqn in jaxpr.eqns if not walk.absorbed.isdisjoint(eqn.outvars)]
        leaves = enumerate(walk.leaves, len(walk.accs))
        places = walk.accs | {x.var: i for i, x in leaves if x.scope is walk.top}
        # A call may take operands that its result does not need.
        read = dict.fromkeys(x for eqn in eqns for x in eqn.invars if isinstance(x, Var))
        idle = [x for x in read if x not in places and x not in walk.absorbed]
        if idle and self.has_rules:
            raise Untranslatable("a derivative rule takes an operand that the function ignores")
        if idle:
            return None
        body = sub_jaxpr(jaxpr, list(places), jaxpr.outvars, eqns)

        def apply(*arguments: jax.Array) -> list[jax.Array]:
            given = (
                lax.reshape(arguments[place], var.aval.shape).astype(var.aval.dtype)
                for var, place in places.items()
            )
            return evaluate_jaxpr(body, [], *given)

        return apply

    @property
    def sources(self) -> list[int | None]:
        """For each input that is an argument as it was given, its place after the accumulators."""
        places = {x: i for i, x in enumerate(self._walk.top.jaxpr.invars[len(self._walk.accs) :])}
        return [places.get(x.var) if x.scope is self._walk.top else None for x in self._walk.leaves]

    def inputs(self, *operands: jax.Array | None) -> list[jax.Array]:
        """What the formulas read, given the arguments after the accumulators. None is unread."""
        walk, jaxpr = self._walk, self._closed.jaxpr
        wanted = [leaf.var for leaf in walk.leaves if leaf.scope is walk.top]
        before = sub_jaxpr(
            jaxpr, [*jaxpr.constvars, *jaxpr.invars[len(walk.accs) :]], wanted, jaxpr.eqns
        )
        values = iter(jax.core.eval_jaxpr(before, [], *self._closed.consts, *operands))
        inputs = []
        for scope, var, axes in walk.leaves:
            value = jnp.asarray(next(values) if scope is walk.top else scope.consts[var])
            sizes = enumerate(self.shape)
            value = lax.reshape(value, [size if axis in axes else 1 for axis, size in sizes])
            inputs.append(value.astype(jnp.bfloat16) if value.dtype == np.bool_ else value)
        return inputs
