"""Sets apart the operands of a backward body's FP8 products that the forward body quantises.

Their FP8 copies will be the residuals, so the backward body does not recompute them.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_nuvec.jaxprs.inlining import copied, substituted
from jax_nuvec.ops.fp8.recipes import Recipe
from jax_nuvec.transforms.accelerate.fp8_choice import choose_recipe
from jax_nuvec.transforms.accelerate.own_fp8 import dequantized_in
from jax_nuvec.transforms.accelerate.quantizing import converts_floats
from jax_nuvec.transforms.accelerate.residuals.choice import size_of
from jax_nuvec.transforms.accelerate.residuals.partition import Passes
from jax_nuvec.transforms.accelerate.residuals.recomputable import variables
from jax_nuvec.transforms.accelerate.rules import Rules
from jax_nuvec.transforms.accelerate.sharing_mark import mark
from jax_nuvec.transforms.lax_products import is_lax_product


class Shared(NamedTuple):
    source: Any
    """The forward body's value."""
    stand_in: Var
    """What the backward body reads for it."""
    is_weight: bool
    reader: JaxprEqn


def _in_fp8(rules: Rules, eqns: Sequence[JaxprEqn]) -> Iterator[tuple[int, Recipe]]:
    for index, eqn in enumerate(eqns):
        if is_lax_product(eqn) and (recipe := choose_recipe(rules, eqn)[0]):
            yield index, recipe


def _views_before(var: Var, writers: dict[Var, JaxprEqn], passes: Passes) -> list[JaxprEqn]:
    """What a product looks through: transposes, and the conversion of a body's argument."""
    views: list[JaxprEqn] = []
    while (eqn := writers.get(var)) and variables(eqn.invars):
        if eqn.primitive is not lax.transpose_p and not converts_floats(eqn):
            break
        views.append(eqn)
        (var,) = variables(eqn.invars)
    if var in writers or var not in passes.in_memory:
        views = views[: next((i for i, x in enumerate(views) if converts_floats(x)), None)]
    return views[::-1]


def shared_operands(passes: Passes, *rules: Rules) -> tuple[Passes, list[Shared]]:
    """`rules` are those of the two bodies. The backward one then reads stand-ins, as its own."""
    before, after = passes.forward.eqns, passes.backward
    sides = collections.defaultdict[tuple[Var, Recipe], set[int]](set)
    dequantized = dequantized_in(passes.forward, ())
    for index, recipe in _in_fp8(rules[0], before):
        for side, x in enumerate(before[index].invars[:2]):
            if isinstance(x, Var) and x not in dequantized:
                sides[x, recipe].add(side)
    products = dict(_in_fp8(rules[1], after)) if sides else {}
    # A checkpoint's backward pass quantises what it recomputes.
    if any(rules[1].site.of(after[i]).phase != "backward" for i in products):
        return passes, []

    writers = {x: eqn for eqn in before for x in eqn.outvars}
    shared: dict[tuple[Any, bool], Shared] = {}
    eqns: list[JaxprEqn] = []
    for index, eqn in enumerate(after):
        names: dict[Var, Any] = {}
        for x in variables(eqn.invars[:2]) if index in products else ():
            if not (found := sides.get((x, products[index]))):
                continue
            views = _views_before(x, writers, passes)
            source, is_weight = views[0].invars[0] if views else x, 1 in found
            new = Shared(source, Var(source.aval), is_weight, eqn)
            local: dict[Any, Any] = {source: shared.setdefault((source, is_weight), new).stand_in}
            eqns += [copied(view, local) for view in views]
            names[x] = local[x]
        eqns.append(eqn.replace(substituted(eqn.invars, names)) if names else eqn)
    own = passes.own.union(x.stand_in for x in shared.values())
    return passes._replace(backward=eqns, own=own), list(shared.values())


def _copy_bytes(operand: Shared) -> int:
    return size_of(operand.source) // operand.source.aval.dtype.itemsize


def with_marks(passes: Passes, shared: Sequence[Shared]) -> Passes:
    """Defines the stand-ins. All residuals together take fewer bytes than JAX's own did."""
    at_hand = passes.saved.keys() | passes.in_memory.keys()
    room = passes.residual_bytes - sum(map(size_of, passes.residuals))
    before, marks = list(passes.forward.eqns), []
    for operand in sorted(shared, key=lambda x: (x.source in at_hand, _copy_bytes(x))):
        source, stand_in, is_weight, reader = operand
        if source not in at_hand:
            # The backward body may also recompute the value, under its own name.
            alias = Var(source.aval)
            before.append(mark(reader, source, alias, is_weight=is_weight, has_room=True))
            source = alias
        has_room = operand.source not in at_hand or _copy_bytes(operand) < room
        room -= has_room * _copy_bytes(operand)
        marks.append(mark(reader, source, stand_in, is_weight=is_weight, has_room=has_room))
    own = passes.own.difference(x.stand_in for x in shared)
    return passes.with_equations(before, [*marks, *passes.backward])._replace(own=own)
