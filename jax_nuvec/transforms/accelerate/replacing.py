"""Puts our product in place of each region of one jaxpr."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_nuvec.epilogue.translation import Untranslatable, obstacle
from jax_nuvec.gemm.problem import Symmetry
from jax_nuvec.jaxprs.dataflow import labels_of
from jax_nuvec.jaxprs.inlining import inlined, substituted
from jax_nuvec.jaxprs.ordering import in_dependency_order
from jax_nuvec.ops.base.precision import Precision
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.cross_entropy.primitive import loss_p, total_p
from jax_nuvec.ops.dot.reference import Product
from jax_nuvec.ops.experts.primitive import experts_p
from jax_nuvec.ops.fp8.dense import Fp8Product
from jax_nuvec.ops.fp8.ragged import Fp8Fused, multiply_groups_in_fp8
from jax_nuvec.ops.fp8.recipes import Recipe
from jax_nuvec.ops.linalg.dense import options_for_product
from jax_nuvec.ops.ragged.fused import Fused
from jax_nuvec.ops.ragged.primitive import multiply_groups
from jax_nuvec.ops.ragged.reference import RaggedProduct
from jax_nuvec.transforms.accelerate import own_fp8
from jax_nuvec.transforms.accelerate.fp8_choice import choose_recipe, is_our_product, needs_twin
from jax_nuvec.transforms.accelerate.fusion import regions
from jax_nuvec.transforms.accelerate.fusion.graph import Graph
from jax_nuvec.transforms.accelerate.fusion.region import Region
from jax_nuvec.transforms.accelerate.fusion.tracing import run_region
from jax_nuvec.transforms.accelerate.quantizing import fp8_products
from jax_nuvec.transforms.accelerate.rules import Rules
from jax_nuvec.transforms.accelerate.twins import Function, with_twin
from jax_nuvec.transforms.checkpointing import named_for_saving, needs_name
from jax_nuvec.transforms.lax_linalg import triangle_of
from jax_nuvec.transforms.lax_products import (
    is_lax_product,
    is_ragged,
    mark_as_left,
    ragged_form,
    why_left,
)

_NO_SUCH_TYPE = "no product of ours has its type"
_OF_A_TWIN = "not FP8, since it is part of a transpose or a higher derivative"
_WITHOUT_FP8 = {
    **dict.fromkeys([loss_p, total_p], "the loss has no FP8 form"),
    experts_p: "it is a call of experts, which takes fp8 itself",
}
_COPIES = lax.transpose_p, lax.broadcast_in_dim_p, lax.convert_element_type_p, lax.conj_p


def equations_of(
    function: Callable[..., Any], atoms: Sequence[Any], results: Sequence[Var], dot: JaxprEqn
) -> list[JaxprEqn]:
    with dot.ctx.manager:
        traced = jax.make_jaxpr(function)(*(x.aval for x in atoms))
    if traced.consts or traced.out_avals != [x.aval for x in results]:
        raise Untranslatable
    jaxpr = traced.jaxpr
    names: dict[Any, Any] = dict(
        zip((*jaxpr.invars, *jaxpr.outvars), (*atoms, *results), strict=True)
    )
    return [
        eqn.replace(
            substituted(eqn.invars, names),
            substituted(eqn.outvars, names),
            source_info=dot.source_info,
        )
        for eqn in jaxpr.eqns
    ]


def _precision_of(dot: JaxprEqn) -> Precision:
    return dot.params["precision"] or (lax.Precision.DEFAULT,) * 2


def _twinned(rules: Rules, dot: JaxprEqn, in_fp8: Function, plain: Function) -> Function:
    return functools.partial(with_twin, in_fp8, plain) if needs_twin(rules, dot) else in_fp8


def _replacement(
    rules: Rules,
    jaxpr: Jaxpr,
    graph: Graph,
    region: Region,
    symmetry: Symmetry | None,
    recipe: Recipe | None = None,
) -> list[JaxprEqn]:
    """Raises `Untranslatable` if no product has the region's meaning and type."""
    dot, acc = graph.eqns[region.members[0]], region.acc
    result = region.results[0].aval
    form = ragged_form(dot) if region.is_ragged else None

    def run_by(kind: Any, options: Options, **fields: Any) -> Callable[..., list[jax.Array]]:
        product = (functools.partial(kind, form=form) if form else kind)(
            region.contraction,
            _precision_of(dot),
            result.dtype,
            dot.params["out_sharding"] and acc.aval.sharding,
            options,
            result.weak_type,
            unfused_dtype=acc.aval.dtype,
            is_optional=True,
            symmetry=symmetry if len(region.accs) == 1 else None,
            **fields,
        )
        return functools.partial(run_region, jaxpr, graph, region, product)

    options = rules.options.noting(_OF_A_TWIN) if recipe else rules.options
    fused = run_by(Fused if form else Product, options)
    if recipe:
        in_fp8 = run_by(Fp8Fused if form else Fp8Product, rules.options, recipe=recipe)
        fused = _twinned(rules, dot, in_fp8, fused)
    return equations_of(fused, region.reads(graph), region.defines, dot)


def _stand_in_for_ragged(
    rules: Rules, graph: Graph, index: int, recipe: Recipe | None = None
) -> dict[int, list[JaxprEqn]]:
    dot = graph.eqns[index]
    (result,), form = dot.outvars, ragged_form(dot)
    assert form is not None
    product = RaggedProduct(form, _precision_of(dot), result.aval.dtype, rules.options)
    multiply: Callable[..., Any] = functools.partial(multiply_groups, product, result.aval)
    if recipe:
        in_fp8 = functools.partial(multiply_groups_in_fp8, recipe, product, result.aval)
        noted = replace(product, options=rules.options.noting(_OF_A_TWIN))
        plain = functools.partial(multiply_groups, noted, result.aval)
        multiply = _twinned(rules, dot, in_fp8, plain)
    eqns = equations_of(multiply, dot.invars, [result], dot)
    graph.take([index], dot.invars, ())
    return {index: eqns}


def _stand_ins(graph: Graph, region: Region, eqns: list[JaxprEqn]) -> dict[int, list[JaxprEqn]]:
    graph.take(region.members, region.reads(graph), region.epilogue)
    return {member: [] for member in region.members} | {max(region.members): eqns}


def _take_first(
    rules: Rules,
    jaxpr: Jaxpr,
    graph: Graph,
    index: int,
    offered: Iterable[Region],
    symmetry: Symmetry | None = None,
    recipe: Recipe | None = None,
) -> dict[int, list[JaxprEqn]]:
    """The stand-ins for the first region that a product of ours can replace, if there is one."""
    for region in offered:
        with contextlib.suppress(Untranslatable):
            eqns = _replacement(rules, jaxpr, graph, region, symmetry, recipe)
            return _stand_ins(graph, region, eqns)
    if is_ragged(graph.eqns[index]):
        with contextlib.suppress(Untranslatable):
            return _stand_in_for_ragged(rules, graph, index, recipe)
    return {}


def _take(
    rules: Rules, jaxpr: Jaxpr, graph: Graph, index: int, symmetry: Symmetry | None
) -> dict[int, list[JaxprEqn]]:
    """What stands in for each equation that the product at this place concerns."""
    dot, options = graph.eqns[index], rules.options
    if (reason := why_left(dot)) is None:
        offered = regions(graph, index, may_merge=rules.may_merge)
        if (triangle := triangle_of(dot, jaxpr)) and not is_ragged(dot):
            # Its epilogue would read a mask that XLA otherwise never stores.
            offered = iter([*offered][-1:])
            rules = rules._replace(options=options_for_product(options, triangle.aval))
        if taken := _take_first(rules, jaxpr, graph, index, offered, symmetry):
            return taken
        reason = _NO_SUCH_TYPE
    return {index: mark_as_left(dot, reason, options)}


def _without_unread(
    eqns: Sequence[JaxprEqn], graph: Graph, results: Sequence[Any]
) -> list[JaxprEqn]:
    """Drops the steps that epilogues now take, and the copies that products look through."""
    read = {x for x in results if isinstance(x, Var)}
    steps = {graph.result(index) for index in graph.looked_through}
    kept = []
    for eqn in reversed(eqns):
        is_spare = eqn.primitive in _COPIES or not steps.isdisjoint(eqn.outvars)
        if is_spare and not is_our_product(eqn) and read.isdisjoint(eqn.outvars):
            continue
        kept.append(eqn)
        read.update(x for x in eqn.invars if isinstance(x, Var))
    return kept[::-1]


def with_steps_in_sight(jaxpr: Jaxpr) -> Jaxpr:
    """Inlines the jits that return an activation with its residuals, so an epilogue can pick."""
    if not any(map(is_lax_product, jaxpr.eqns)):
        return jaxpr
    return inlined(jaxpr, lambda eqn: len(eqn.outvars) > 1 and not obstacle(eqn))


def _noting(eqn: JaxprEqn, notes: Sequence[str]) -> JaxprEqn:
    """For an equation of ours."""
    ((name, how),) = eqn.params.items()
    return eqn.replace(params={name: replace(how, options=how.options.noting(*notes))})


def named_for_policy(rules: Rules, jaxpr: Jaxpr) -> Jaxpr:
    eqns: list[JaxprEqn] = []
    for eqn in jaxpr.eqns:
        if eqn.primitive is lax.dot_general_p and needs_name(rules.remat3_policy, eqn):
            unnamed = [Var(eqn.outvars[0].aval)]
            eqns += (
                eqn.replace(outvars=unnamed),
                *equations_of(named_for_saving, unnamed, eqn.outvars, eqn),
            )
        else:
            eqns.append(eqn)
    return jaxpr.replace(eqns=eqns)


def replace_products(
    rules: Rules, jaxpr: Jaxpr, from_fp8: Mapping[Var, bool], symmetries: Mapping[int, Symmetry]
) -> Sequence[JaxprEqn]:
    """The jaxpr's new equations. Those of the jaxprs inside them are not looked at."""
    stand_ins: dict[int, list[JaxprEqn]] = {}
    options: dict[int, Options] = {}
    recipes: dict[int, Recipe] = {}
    for index, eqn in enumerate(jaxpr.eqns):
        if is_our_product(eqn) and (notes := choose_recipe(rules, eqn)[1]):
            stand_ins[index] = [_noting(eqn, notes)]
        elif rules.fp8 is not None and (why := _WITHOUT_FP8.get(eqn.primitive)):
            stand_ins[index] = [_noting(eqn, [f"not FP8, since {why}"])]
        elif eqn.primitive is lax.dot_general_p and labels_of(eqn.invars, from_fp8) == (True, True):
            stand_ins[index] = mark_as_left(eqn, own_fp8.REASON, rules.options)
        elif is_lax_product(eqn):
            recipe, notes = choose_recipe(rules, eqn)
            options[index] = rules.options.noting(*notes)
            if recipe:
                recipes[index] = recipe
    if not (options or stand_ins):
        return jaxpr.eqns
    graph = Graph(jaxpr)
    in_fp8 = fp8_products(rules, graph, recipes, list(options), jaxpr.outvars)
    for index in options:
        if index in recipes and index not in stand_ins:
            offered = in_fp8.regions(graph, index, may_merge=rules.may_merge)
            recipe = in_fp8.recipes[index]
            stand_ins |= _take_first(rules, jaxpr, graph, index, offered, recipe=recipe)
            options[index] = rules.options.noting(f"not FP8, since {_NO_SUCH_TYPE}")
        if index not in stand_ins:
            # A product that a gate took in would lose its own FP8 recipe.
            may_merge = rules.may_merge and not recipes
            own = rules._replace(options=options[index], may_merge=may_merge)
            stand_ins |= _take(own, jaxpr, graph, index, symmetries.get(index))
    eqns = [new for i, eqn in enumerate(jaxpr.eqns) for new in stand_ins.get(i, [eqn])]
    return _without_unread(in_dependency_order(eqns), graph, jaxpr.outvars)
