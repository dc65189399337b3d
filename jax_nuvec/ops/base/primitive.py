"""Defines a primitive from an operation's lowering and rules."""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_nuvec.epilogue.evaluation import of_chosen
from jax_nuvec.jaxprs.eager import checking_only_results, define_eager_call, sending_constants
from jax_nuvec.ops.base.lowering import Lowering

Rule = Callable[..., Any]


def types_of(function: Rule, *operands: Any, **params: Any) -> list[Any]:
    """Unlike `jax.eval_shape`'s, they carry shardings and varying axes."""
    return jax.make_jaxpr(functools.partial(function, **params))(*operands).out_avals


def one_by_one(function: Rule, operands: Sequence[Any], axes: Sequence[Any]) -> Any:
    """A batching rule that runs one index after another, for a function with a list of results."""
    moved = [
        x if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    mapped = [i for i, axis in enumerate(axes) if axis is not None]
    of_mapped = of_chosen(function, moved, mapped)
    results = lax.map(lambda x: of_mapped(*x), [moved[i] for i in mapped])
    return results, [0] * len(results)


def dce_rule(keeping: Callable[[Any, Sequence[bool]], Any]) -> Rule:
    """`keeping(product, used)` is the parameter for those results, or None if all must stay."""

    def rule(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
        eqn = rest[-1]  # From JAX 0.12 on, another argument comes before it.
        if any(used) and not all(used) and (kept := keeping(eqn.params["product"], used)):
            eqn = eqn.replace(outvars=list(compress(eqn.outvars, used)), params={"product": kept})
        return [any(used)] * len(eqn.invars), eqn if any(used) else None

    return rule


def define(
    name: str,
    lowering: type[Lowering[Any]],
    batch: Rule,
    *,
    abstract_eval: Rule | None = None,
    multiple_results: bool = False,
    for_eager_calls: Callable[..., dict[str, Any]] = dict,
) -> Primitive:
    """`batch` is called only if an operand is mapped. The types are by default the reference's.

    `for_eager_calls` makes the parameters compare by value, so that calls share a program.
    """

    def types_of_reference(*operands: Any, **params: Any) -> Any:
        avals = types_of(lowering.reference, *operands, **params)
        return avals if multiple_results else avals[0]

    def batch_if_mapped(axis_data: Any, operands: Any, axes: Any, **params: Any) -> Any:
        if any(axis is not None for axis in axes):
            return batch(axis_data, operands, axes, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results) if multiple_results else None

    def rule(step: Rule) -> Rule:
        return lambda *arguments, **params: step(lowering(*arguments, **params))

    primitive, on_any_platform = Primitive(name), Primitive(f"{name}_on_any_platform")
    for each in primitive, on_any_platform:
        each.multiple_results = multiple_results
        each.def_abstract_eval(abstract_eval or types_of_reference)
    define_eager_call(primitive, for_eager_calls)
    batching.fancy_primitive_batchers[primitive] = batch_if_mapped
    # The rule may look beyond the types of its operands, so JAX must not reuse what it emits.
    lower = rule(lambda equation: equation.for_platforms(on_any_platform))
    mlir.register_lowering(primitive, lower, cacheable=False)
    # But JAX puts rules for several platforms into one module only if they are cacheable.
    mlir.register_lowering(on_any_platform, rule(lowering.elsewhere))
    mlir.register_lowering(on_any_platform, rule(lowering.for_cuda), platform="cuda")
    return primitive


def _as_arrays(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_arrays(x) for x in value]
    if isinstance(value, jax.Array | ad.Zero) or ad.is_undefined_primal(value):
        return value
    return value if jax.typeof(value).dtype == jax.dtypes.float0 else jnp.asarray(value)


def _given_arrays(name: str, rule: Rule, places: Sequence[int] | None) -> Rule:
    @functools.wraps(rule)
    def call(*arguments: Any, **params: Any) -> Any:
        with sending_constants():
            given = [
                _as_arrays(x) if places is None or i in places else x
                for i, x in enumerate(arguments)
            ]
            return checking_only_results(name, lambda: rule(*given, **params))

    return call


def give_rules_arrays() -> None:
    """Lets our derivative and batching rules assume arrays. Call it once all are registered.

    JAX hands a rule what the caller gave it, which may be a Python number, a literal or NumPy's
    array. Outside `jit`, a rule's own steps are also kept from JAX's checking modes.
    """
    tables: list[tuple[Any, Sequence[int] | None]] = [
        (ad.primitive_jvps, None),
        (ad.primitive_transposes, None),
        (batching.fancy_primitive_batchers, [1]),
    ]
    for rules, places in tables:
        for primitive in [x for x in rules if x.name.startswith("nuvec_")]:
            rules[primitive] = _given_arrays(primitive.name, rules[primitive], places)
