"""Finds the equations around a product of lax that one of our products can take in."""

from collections.abc import Iterator

from jax_nuvec.epilogue.translation import FLOATS
from jax_nuvec.transforms.accelerate.fusion import chains, forks, gates
from jax_nuvec.transforms.accelerate.fusion.graph import Graph
from jax_nuvec.transforms.accelerate.fusion.region import (
    Region,
    bare_region,
    starts_a_region,
    with_narrow_operands,
)


def _candidates(graph: Graph, bare: Region, may_merge: bool) -> Iterator[Region | None]:
    if bare.acc.aval.dtype in FLOATS:
        if may_merge:
            yield gates.of_two_weights(graph, bare)
            yield gates.of_a_packed_weight(graph, bare)
            yield from forks.regions(graph, bare)
        yield from chains.regions(graph, bare)


def regions(graph: Graph, index: int, *, may_merge: bool) -> Iterator[Region]:
    """Of the dot at this place, largest first. The last has no epilogue, unless the dot is ragged.

    `may_merge` allows those that merge two products, or have results that one of them may not need.
    """
    if not starts_a_region(graph, index):
        return
    bare = bare_region(graph, index)
    for region in _candidates(graph, bare, may_merge):
        if region and graph.can_replace(region.members, region.reads(graph), region.epilogue):
            yield with_narrow_operands(graph, region)
    if not bare.is_ragged:
        yield with_narrow_operands(graph, bare)
