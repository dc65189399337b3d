"""Chooses how the operands of one jaxpr's FP8 products are quantised."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import Var

from jax_nuvec.epilogue.translation import FLOATS
from jax_nuvec.ops.base.contraction import Labels
from jax_nuvec.ops.fp8.dense import has_k_first
from jax_nuvec.ops.fp8.recipes import Recipe, Role
from jax_nuvec.ops.ragged.reference import Form
from jax_nuvec.transforms.accelerate.fusion import regions
from jax_nuvec.transforms.accelerate.fusion.graph import Graph
from jax_nuvec.transforms.accelerate.fusion.region import Region, bare_region, starts_a_region
from jax_nuvec.transforms.accelerate.rules import Rules
from jax_nuvec.transforms.accelerate.sharing_mark import shared_p
from jax_nuvec.transforms.lax_products import is_lax_product, is_ragged, ragged_form

_StandIns = Mapping[Var, tuple[Var, Labels]]
"""For an operand, the array to read in its place, and which of its axes each of that array's is."""


def _transposed_results(graph: Graph, indices: Sequence[int]) -> _StandIns:
    """A product takes in the transposes after it, and its untransposed result is then gone."""
    stand_ins = {}
    for index in indices:
        if (dot := graph.eqns[index]).primitive is lax.dot_general_p:
            region = bare_region(graph, index)
            labels = region.contraction
            axes = tuple(map(labels.dot_order.index, labels.result))
            stand_ins[dot.outvars[0]] = region.acc, axes
    return stand_ins


def converts_floats(eqn: Any) -> bool:
    return (
        eqn.primitive is lax.convert_element_type_p
        and eqn.params["sharding"] is None
        and all(x.aval.dtype in FLOATS for x in (*eqn.invars, *eqn.outvars))
    )


def _originals(graph: Graph, in_fp8: Mapping[int, Recipe], results: Sequence[Any]) -> _StandIns:
    """Of the converted copies of the jaxpr's inputs and constants that only FP8 products read."""
    writers = {var: eqn for eqn in graph.eqns for var in eqn.outvars}
    for eqn in graph.eqns:
        if eqn.primitive is shared_p and eqn.invars[0] not in writers:
            del writers[eqn.outvars[0]]
    readers = collections.defaultdict(list)
    for index, atoms in enumerate([*(eqn.invars for eqn in graph.eqns), results]):
        for var in atoms:
            if isinstance(var, Var):
                readers[var].append(index)

    def final_readers(var: Var) -> Iterator[int]:
        for index in readers[var]:
            if index < len(graph.eqns) and graph.eqns[index].primitive is lax.transpose_p:
                yield from final_readers(graph.eqns[index].outvars[0])
            else:
                yield index

    # XLA merges equal conversions, so they stay or go together.
    equals: dict[Any, dict[Var, tuple[Var, Labels]]] = collections.defaultdict(dict)
    for eqn in filter(converts_floats, graph.eqns):
        (source,), (copy,) = eqn.invars, eqn.outvars
        axes = tuple(range(copy.aval.ndim))
        while isinstance(source, Var) and source in writers:
            if (writer := writers[source]).primitive is not lax.transpose_p:
                break
            order = writer.params["permutation"]
            (source,), axes = writer.invars, tuple(axes[order.index(i)] for i in range(len(order)))
        if isinstance(source, Var) and source not in writers:
            equals[source, copy.aval.dtype][copy] = source, axes
    return {
        copy: original
        for copies in equals.values()
        if all(index in in_fp8 for copy in copies for index in final_readers(copy))
        for copy, original in copies.items()
    }


def _marked_weights(graph: Graph) -> set[Var]:
    """Those of a forward pass in another jaxpr, with their transposed and converted copies."""
    weights: set[Var] = set()
    for eqn in graph.eqns:
        if eqn.primitive is shared_p:
            weights.update(eqn.outvars * eqn.params["is_weight"])
        elif eqn.primitive is lax.transpose_p or converts_floats(eqn):
            weights.update(eqn.outvars * (isinstance(x := eqn.invars[0], Var) and x in weights))
    return weights


def _reading(stand_ins: _StandIns, region: Region) -> Region | None:
    """None if the two weights would then lie differently."""

    def read(atom: Any, labels: Labels) -> tuple[Any, Labels]:
        if not isinstance(atom, Var) or atom not in stand_ins:
            return atom, labels
        array, axes = stand_ins[atom]
        return array, tuple(labels[axis] for axis in axes)

    a, b = region.contraction[:2]
    arrays, (a, *of_weights) = zip(*map(read, region.operands, (a, b, b)), strict=True)
    if len(set(of_weights)) > 1 or len({x.aval.dtype for x in arrays[1:]}) > 1:
        return None
    contraction = region.contraction._replace(a=a, b=of_weights[0])
    return region._replace(operands=arrays, contraction=contraction)


class Fp8Products(NamedTuple):
    recipes: Mapping[int, Recipe]
    """By the products' places among the equations."""
    stand_ins: _StandIns

    def regions(self, graph: Graph, index: int, *, may_merge: bool) -> Iterator[Region]:
        """Largest first. Only products that are quantised alike may merge."""
        fused = (x for x in regions(graph, index, may_merge=may_merge) if x.epilogue)
        bare = [bare_region(graph, index)] if starts_a_region(graph, index) else []
        for region in itertools.chain(fused, bare):
            dots = [i for i in region.members if is_lax_product(graph.eqns[i])]
            are_alike = all(self.recipes.get(i) == self.recipes[index] for i in dots)
            if are_alike and (reading := _reading(self.stand_ins, region)):
                yield reading


def _for_groups(rules: Rules, dot: Any, recipe: Recipe) -> Recipe:
    """A weight's gradient is of the rows and then the cotangent, and x's starts with that."""
    is_backward = rules.site.of(dot).phase == "backward"
    if ragged_form(dot) is Form.TN:
        return recipe._replace(w=recipe.cotangent if is_backward else recipe.x)
    return recipe._replace(x=recipe.cotangent) if is_backward else recipe


def fp8_products(
    rules: Rules,
    graph: Graph,
    recipes: Mapping[int, Recipe],
    taken: Sequence[int],
    results: Sequence[Any],
) -> Fp8Products:
    """`taken` has the other products too."""
    dense = {i: x for i, x in recipes.items() if not is_ragged(graph.eqns[i])}
    chosen = {i: _for_groups(rules, graph.eqns[i], recipes[i]) for i in recipes.keys() - dense}
    if not dense:
        return Fp8Products(chosen, {})
    # XLA converts a scanned weight as it copies the slice, which is then half as large.
    originals = {} if rules.is_in_loop else _originals(graph, dense, results)
    stand_ins = {**_transposed_results(graph, taken), **originals}
    weights = _marked_weights(graph)
    keys: dict[int, list[tuple[Any, Role]]] = {}
    transposes: dict[tuple[Any, Role], set[bool]] = collections.defaultdict(set)

    for index, recipe in dense.items():
        region = _reading(stand_ins, bare_region(graph, index))
        assert region
        names = [x if isinstance(x, Var) else None for x in region.operands]
        if rules.site.of(graph.eqns[index]).phase == "backward":
            # JAX puts the cotangent first. The other operand is quantised as it was on the way out.
            is_weight = (names[1], recipe.w) in transposes or names[1] in weights
            recipe = recipe._replace(x=recipe.cotangent, w=recipe.w if is_weight else recipe.x)
        chosen[index], keys[index] = recipe, list(zip(names, recipe, strict=False))
        for key, labels in zip(keys[index], region.contraction, strict=False):
            transposes[key].add(has_k_first(labels, region.contraction))

    for index in dense:
        x, w = (
            key[1]._replace(
                makes_both_copies=len(transposes[key]) > 1, gradient_dtype=atom.aval.dtype
            )
            for key, atom in zip(keys[index], graph.eqns[index].invars, strict=True)
        )
        chosen[index] = chosen[index]._replace(x=x, w=w)
    return Fp8Products(chosen, stand_ins)
