"""Tiles, the order in which a grid takes them, and how a warp stores its part of one."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_nuvec.gemm.matrix import CACHE_LINE, SECTOR_BYTES, TMA_ALIGNMENT, Matrix, ceil_div
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.triangle import TriangularSchedule

WARP_TILE_M, WARPGROUP_ROWS = 16, 64
# Kernels count in 32 bits up to here, which leaves room for a tile that starts past the edge.
LARGEST_NARROW_INDEX = 2**30 - 2**16
LARGEST_GRID = 2**31 - 1

TileSizes = tuple[Sequence[int], Sequence[int], Sequence[int]]
"""Those that a tile's M, N and K may have. Shared memory and registers rule out some tiles."""


class Tile(NamedTuple):
    m: int
    n: int
    k: int

    def is_among(self, sizes: TileSizes) -> bool:
        return all(size in allowed for size, allowed in zip(self, sizes, strict=True))


class Schedule(NamedTuple):
    """How many tiles there are, and their rasterisation."""

    down: int
    across: int
    group_rows: int
    """The height of a rasterisation group, in tiles."""
    total: int

    @classmethod
    def covering(
        cls,
        sizes: tuple[int, int],
        batch: tuple[int, ...],
        rows: int,
        columns: int,
        group_rows: int = 1,
    ) -> "Schedule":
        down, across = ceil_div(sizes[0], rows), ceil_div(sizes[1], columns)
        return cls(down, across, min(group_rows, down), down * across * math.prod(batch))

    @classmethod
    def of_product(
        cls, problem: Problem, rows: int, columns: int, group_rows: int = 1
    ) -> "Schedule":
        """With a ragged M, `total` is the most tiles that any group sizes make."""
        if not problem.is_ragged_in_m:
            return cls.covering((problem.m, problem.n), problem.batch, rows, columns, group_rows)
        groups, *repeats = problem.batch
        dense = cls.covering((problem.m, problem.n), tuple(repeats), rows, columns, group_rows)
        down = min(dense.down + groups, problem.m)
        return dense._replace(total=dense.total // dense.down * down)


def tensor_core_schedule(
    problem: Problem, rows: int, columns: int, group_rows: int = 1
) -> Schedule | TriangularSchedule:
    kind = TriangularSchedule if problem.symmetry else Schedule
    return kind.of_product(problem, rows, columns, group_rows)


def index_type(*sizes: int) -> str:
    """Indices have 32 bits where that is enough. Offsets always have 64."""
    return "u32" if max(sizes) <= LARGEST_NARROW_INDEX else "u64"


def expected_tiles(problem: Problem, rows: int, columns: int) -> int:
    if not problem.is_ragged_in_m:
        return tensor_core_schedule(problem, rows, columns).total
    groups = min(problem.batch[0], problem.m)
    # The last tile of a group is half full on average, and a small group still takes one.
    down = max(groups, round(problem.m / rows + groups / 2))
    return down * ceil_div(problem.n, columns) * math.prod(problem.batch[1:])


def useful_sizes(sizes: Sequence[int], extent: int) -> Sequence[int]:
    """Of ascending tile sizes, those up to the first that covers `extent`."""
    return sizes[: 1 + bisect.bisect_left(sizes, extent)]


def widest_swizzle(row_bytes: int) -> int:
    return math.gcd(row_bytes, 128)


def subtile_n(warp_tile_n: int, result: Matrix) -> int:
    """The width of an epilogue subtile: the columns that a warp stages and stores at a time."""
    return widest_swizzle(warp_tile_n * result.item_bytes) // result.item_bytes


def shifted_staging_bytes(warp_tile_n: int, problem: Problem) -> int:
    """What a warp needs to store as shifted_rows.cuh does, or 0 where that does not pay."""
    result = problem.result
    is_unaligned = result.longest_run(16) * result.item_bytes < TMA_ALIGNMENT
    is_by_rows = result.is_row_major and not (problem.symmetry or problem.reductions)
    if not (is_unaligned and is_by_rows and warp_tile_n * result.item_bytes > CACHE_LINE):
        return 0
    return WARP_TILE_M * (widest_swizzle(warp_tile_n * result.item_bytes) + SECTOR_BYTES)
