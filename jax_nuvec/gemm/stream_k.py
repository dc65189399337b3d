"""Stream-K: the SMs that a short last wave would leave idle take shares of its tiles' K."""

from typing import NamedTuple

from jax_nuvec.gemm.matrix import CACHE_LINE, ceil_div
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import Schedule, Tile

_MOST_PARTS = 8
# In steps of a cache line's depth, whatever the tile: what each block's partial sums add to the
# whole product, and what one adds to its own block.
_TRAFFIC_STEPS, _STORE_STEPS = 0.2, 6


class Tail(NamedTuple):
    """The last wave. A cluster counts as one block here, and its tiles as one."""

    schedule: Schedule
    tile: Tile
    cluster: int
    blocks: int
    parts: int
    part_depth: int
    share: float
    """Of a whole tile's time, what the busiest block takes for its parts."""

    @property
    def tiles(self) -> int:
        return self.schedule.total % self.blocks

    @property
    def whole_tiles(self) -> int:
        return self.schedule.total - self.tiles

    @property
    def part_size(self) -> int:
        """The accumulators of one part of every tile."""
        return self.tiles * self.cluster * self.tile.m * self.tile.n

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.parts * self.part_size


def may_stream(problem: Problem) -> bool:
    """Its pass applies an element-wise epilogue to one real sum."""
    is_plain = not (problem.groups or problem.symmetry or problem.part_depth or problem.parts > 1)
    return is_plain and not (problem.is_compound or problem.reductions)


def cut_tail(
    problem: Problem, schedule: Schedule, tile: Tile, cluster: int, sms: int
) -> Tail | None:
    """The cut that ends soonest, or None if there is no short wave or nothing to cut."""
    blocks, steps = sms // cluster, ceil_div(problem.k, tile.k)
    if not (tiles := schedule.total % blocks):
        return None
    per_line = CACHE_LINE / (tile.k * problem.wider.item_bytes)
    cuts = []
    for parts in range(2, min(_MOST_PARTS, ceil_div(blocks, tiles)) + 1):
        # The blocks that are left over take this many last parts each, which are that much shorter.
        turns = ceil_div(tiles, blocks - (parts - 1) * tiles)
        stores = (turns - 1) * round(_STORE_STEPS * per_line)
        depth = ceil_div(steps * turns + stores, (parts - 1) * turns + 1)
        if (parts - 1) * depth < steps:
            tail = Tail(schedule, tile, cluster, blocks, parts, depth * tile.k, depth / steps)
            cuts.append((depth + _TRAFFIC_STEPS * per_line * parts * tiles * cluster, tail))
    return min(cuts, key=lambda cut: cut[0])[1] if cuts else None
