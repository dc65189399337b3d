"""A plan: which kernel multiplies a problem, and everything about it that is a choice."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from jax_nuvec.planning.problem import TMA_ALIGNMENT, Matrix, Problem, ceil_div

WARP_ROWS = 16
WARPGROUP_ROWS = 64


class Method(Enum):
    """How the multiplications are done; the values are the names that `explain` prints."""

    NATIVE = "native"
    TF32 = "tf32"
    TF32X3 = "3xtf32"
    F16X3 = "3xf16"
    FMA = "fma"

    @property
    def is_guarded(self) -> bool:
        return self in (Method.TF32X3, Method.F16X3)


class Tile(NamedTuple):
    m: int
    n: int
    k: int


class Schedule(NamedTuple):
    """The members of `Schedule` in kernels/scheduler.cuh."""

    down: int
    across: int
    band: int
    total: int

    @classmethod
    def covering(
        cls, matrix: Matrix, batch: tuple[int, ...], rows: int, columns: int, band: int = 1
    ) -> "Schedule":
        down, across = ceil_div(matrix.rows, rows), ceil_div(matrix.columns, columns)
        return cls(down, across, min(band, down), down * across * math.prod(batch))


@dataclass(frozen=True)
class Workspace:
    """What the multiplying kernel reads, once the passes before it have filled the workspace."""

    a: Matrix
    b: Matrix
    size: int = 0
    lines: tuple[Matrix, ...] = ()
    """The scale and the count of lossy values of each line of `a` and of `b`, for 3×f16."""
    doubts_offset: int | None = None


@dataclass(frozen=True)
class FmaPlan:
    problem: Problem
    tile: Tile
    thread_tile: tuple[int, int]
    method = Method.FMA

    @property
    def workspace(self) -> Workspace:
        return Workspace(self.problem.a, self.problem.b)

    @property
    def threads(self) -> int:
        return self.tile.m * self.tile.n // math.prod(self.thread_tile)

    @property
    def schedule(self) -> Schedule:
        return Schedule.covering(self.problem.result, self.problem.batch, *self.tile[:2], band=8)


def widest_swizzle(row_bytes: int) -> int:
    return math.gcd(row_bytes, 128)


@dataclass(frozen=True)
class HopperPlan:
    problem: Problem
    """The caller's problem, or its swapped form."""
    method: Method
    workspace: Workspace
    tile: Tile
    cluster: tuple[int, int]
    """Blocks along M and N that share their loads."""
    band: int
    """Clusters that go down the result before the order turns across."""
    blocks: int = 0
    stages: int = 0
    staging_bytes: int = 0
    """Shared memory for each consumer warp's results."""
    held_chunks: int = 0
    """Chunks of results that wait in registers for the next tile's main loop."""
    store_interval: int = 1
    """Steps of that loop between two of them."""

    @property
    def consumer_warps(self) -> int:
        return self.tile.m // WARP_ROWS

    @property
    def threads(self) -> int:
        return self.consumer_warps * 32 + 128

    @property
    def registers(self) -> tuple[int, int]:
        """For each thread of the producer and of the consumer warpgroups."""
        if self.tile.m == WARPGROUP_ROWS:
            return 255, 255
        if self.tile.m == 2 * WARPGROUP_ROWS:
            return (88, 208) if self.method is Method.TF32X3 else (40, 232)
        return 32, 160

    @property
    def staged_k(self) -> int:
        """A stage's depth in the workspace's elements, of which 3×f16 has two for each value."""
        return self.tile.k * (2 if self.method is Method.F16X3 else 1)

    @property
    def steps(self) -> int:
        steps = ceil_div(self.problem.k, self.tile.k)
        return steps + steps % 2 if self.method is Method.F16X3 else steps

    @property
    def stage_bytes(self) -> int:
        copies_of_b = 2 if self.method is Method.TF32X3 else 1
        return (self.tile.m + copies_of_b * self.tile.n) * self.tile.k * self.problem.a.item_bytes

    @property
    def shared_bytes(self) -> int:
        barriers = 3 * 8
        return (
            self.stages * (self.stage_bytes + barriers) + self.consumer_warps * self.staging_bytes
        )

    @property
    def a_in_registers(self) -> bool:
        transposes = self.method is Method.TF32 and not self.workspace.a.is_row_major
        return transposes or self.method is Method.TF32X3

    @property
    def chunk_columns(self) -> int:
        item_bytes = self.problem.result.item_bytes
        return widest_swizzle(self.tile.n * item_bytes) // item_bytes

    @property
    def chunk_bytes(self) -> int:
        return WARP_ROWS * self.chunk_columns * self.problem.result.item_bytes

    @property
    def stores_by_tma(self) -> bool:
        return self.problem.result.as_stored.has_rows_of_whole(TMA_ALIGNMENT)

    @property
    def schedule(self) -> Schedule:
        rows, columns = self.tile.m * self.cluster[0], self.tile.n * self.cluster[1]
        return Schedule.covering(self.problem.result, self.problem.batch, rows, columns, self.band)


Plan = FmaPlan | HopperPlan
