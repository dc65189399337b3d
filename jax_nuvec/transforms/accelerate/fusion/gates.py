"""Gated layers: an epilogue of two products of one operand, or of one product's halves."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jax_nuvec.epilogue.translation import FLOATS
from jax_nuvec.ops.base.contraction import Contraction
from jax_nuvec.transforms.accelerate.fusion.chains import chain_to_stored, closed_chains
from jax_nuvec.transforms.accelerate.fusion.graph import (
    Graph,
    is_constraint,
    is_non_linear,
    is_whole,
)
from jax_nuvec.transforms.accelerate.fusion.halves import cut_in_two
from jax_nuvec.transforms.accelerate.fusion.region import (
    Halves,
    Region,
    bare_region,
    is_bias_or_mark,
    preactivation_of,
    prefix_of,
    starts_a_region,
)


def _is_same(graph: Graph, x: Any, y: Any) -> bool:
    """Libraries cast a layer's input once for each weight."""
    first, second = graph.writer(x), graph.writer(y)
    if x is y or first is None or second is None:
        return x is y
    one, other = graph.eqns[first], graph.eqns[second]
    is_view = one.primitive in (lax.convert_element_type_p, lax.reshape_p)
    is_alike = is_view and (one.primitive, one.params) == (other.primitive, other.params)
    return is_alike and _is_same(graph, one.invars[0], other.invars[0])


def _swapped(region: Region) -> Region:
    a, b, result = region.contraction
    return region._replace(operands=region.operands[::-1], contraction=Contraction(b, a, result))


def _product_behind(graph: Graph, var: Any) -> Region | None:
    """The one of which this is the result, after any marks and biases."""
    while (index := graph.writer(var)) is not None and is_bias_or_mark(graph, index, var):
        var = next(x for x in graph.eqns[index].invars if is_whole(x, var))
    while index is not None and graph.name(index) == "transpose":
        index = graph.writer(graph.eqns[index].invars[0])
    if index is None or not starts_a_region(graph, index):
        return None
    region = bare_region(graph, index)
    return region if region.acc is var else None


def _paired(graph: Graph, first: Region, second: Region) -> Region | None:
    """The first with the second's weight as its gate, if they differ in nothing else."""
    one, other = (graph.eqns[x.members[0]] for x in (first, second))
    if (one.params, one.ctx, first.contraction) != (other.params, other.ctx, second.contraction):
        return None
    if first.is_ragged and not _is_same(graph, first.sizes, second.sizes):
        return None
    swapped = [] if first.is_ragged else [(_swapped(first), _swapped(second))]
    for x, y in (first, second), *swapped:
        (a, b), (shared, gate) = x.operands, y.operands
        if _is_same(graph, a, shared) and b.aval == gate.aval:
            return x._replace(operands=(a, b, gate), gate=y.acc, members=x.members + y.members)
    return None


def _joining(
    graph: Graph, start: Any, is_partner: Callable[[Any], bool], known: Any = None
) -> tuple[int, list[int], Any] | None:
    """The last step, the epilogue and the partner, if it reads no whole value but those two."""
    for chain in filter(None, [chain_to_stored(graph, start), *closed_chains(graph, start)]):
        result, epilogue = (
            graph.result(chain[-1]),
            graph.with_feeders(chain, start, known, marks=True),
        )
        whole = graph.whole_inputs_of(epilogue, start)
        eqns = [graph.eqns[index] for index in epilogue]
        if (
            len(whole) == 1
            and is_partner(whole[0])
            and any(is_non_linear(eqn) or eqn.primitive is lax.mul_p for eqn in eqns)
            and result.aval.dtype in FLOATS
            and result.aval.dtype.itemsize <= start.aval.dtype.itemsize
            and graph.has_readable_inputs(epilogue, start)
        ):
            return chain[-1], epilogue, whole[0]
    return None


def _escapes(graph: Graph, epilogue: Sequence[int], accs: Sequence[Any], result: Any) -> bool:
    """Whether others read a step on the way from the accumulators, as a backward pass does."""
    derived = set(accs)
    for index in epilogue:
        if any(is_whole(x, result) and x in derived for x in graph.eqns[index].invars):
            derived.add(graph.result(index))
    return any(not graph.readers[x] <= set(epilogue) for x in derived - {result})


def _saving(graph: Graph, region: Region, saved: Sequence[Any]) -> Region | None:
    (result,) = region.results
    if not graph.is_stored(result) or any(x.aval != result.aval for x in saved):
        return None
    return region._replace(results=(result, *saved))


def of_two_weights(graph: Graph, bare: Region) -> Region | None:
    def pair_with(var: Any) -> Region | None:
        other = _product_behind(graph, var)
        return other and _paired(graph, bare, other)

    start = preactivation_of(graph, bare.acc)[0]
    if not (found := _joining(graph, start, lambda var: bool(pair_with(var)))):
        return None
    last, steps, partner = found
    result, paired = graph.result(last), pair_with(partner)
    assert paired
    saved, prefixes = zip(*(preactivation_of(graph, x) for x in paired.accs), strict=True)
    members = [*paired.members, *prefixes[0], *prefixes[1], last]
    epilogue = graph.with_feeders([*steps, *prefixes[0], *prefixes[1]], bare.acc, marks=True)
    region = paired._replace(members=members, results=(result,), epilogue=tuple(epilogue))
    if graph.whole_inputs_of(epilogue, *region.accs):
        return None
    escapes = _escapes(graph, epilogue, region.accs, result)
    return _saving(graph, region, saved) if escapes else region


def _is_on_one_device(graph: Graph, bare: Region, before: Sequence[int]) -> bool:
    """The halves of a sharded axis do not lie as the whole does."""
    eqns = (graph.eqns[index] for index in before)
    shardings = [eqn.params["sharding"] for eqn in eqns if is_constraint(eqn)]
    is_spread = any(x.num_devices > 1 for x in shardings if isinstance(x, jax.sharding.Sharding))
    return not (is_spread or bare.acc.aval.sharding.mesh.explicit_axes)


def of_a_packed_weight(graph: Graph, bare: Region) -> Region | None:
    before = prefix_of(graph, bare.acc)
    packed = graph.result(before[-1]) if before else bare.acc
    if not (cut := cut_in_two(graph, packed)) or not _is_on_one_device(graph, bare, before):
        return None
    label, (first, second) = bare.contraction.result[cut.axis], cut.halves
    if bare.is_ragged and label != bare.contraction.b[-1]:
        return None
    bare = _swapped(bare) if label in bare.contraction.a else bare
    if label in bare.contraction.a or not (
        found := _joining(graph, first, lambda x: x is second, second)
    ):
        return None
    last, epilogue, _ = found
    result = graph.result(last)
    region = bare._replace(
        members=[*bare.members, *before, last],
        results=(result,),
        epilogue=tuple(epilogue),
        halves=Halves(label, cut.halves, before),
    )
    if not graph.readers[packed] <= set(cut.equations):
        is_last = cut.axis == packed.aval.ndim - 1 - (first.aval.ndim < packed.aval.ndim)
        saving = _saving(graph, region, cut.halves) if is_last else None
        return saving and saving._replace(results=(*cut.halves, result), joined=packed)
    region = region._replace(members=region.members + cut.equations)
    escapes = _escapes(graph, epilogue, cut.halves, result)
    return _saving(graph, region, cut.halves) if escapes else region
