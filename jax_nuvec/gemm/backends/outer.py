"""The kernel for a very short K, without tensor cores. One block's tile holds all of K."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from jax_nuvec.gemm.arguments import operands, result_tiles
from jax_nuvec.gemm.demand import Demand, Reading
from jax_nuvec.gemm.epilogue_source import epilogue
from jax_nuvec.gemm.matrix import SECTOR_BYTES, ceil_div
from jax_nuvec.gemm.methods.base import Method
from jax_nuvec.gemm.plan import Backend, Choice, KernelPlan
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import LARGEST_GRID, Schedule, Tile, useful_sizes
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Launch
from jax_nuvec.runtime.rates import Rates
from jax_nuvec.runtime.source import Component, Grid, Settings, make_launch

NAME = "outer"
THREADS = 256

_HEIGHTS, _WIDTHS = (16, 32, 64, 128, 256), (64, 128, 256)
# Plain sums of more terms would need compensation.
_DEEPEST = 32
_STATIC_SHARED_BYTES = 48 << 10
_ADDRESSING_REGISTERS = 26
_MOST_ACCUMULATORS = 16


@dataclass(frozen=True)
class OuterPlan(KernelPlan):
    @property
    def run(self) -> int:
        """A lane's columns."""
        return self.tile.n // 32

    @property
    def overhang(self) -> int:
        """The columns to the left of its tile that a block stages, since a row may start there."""
        result = self.problem.result
        return SECTOR_BYTES // result.item_bytes if result.alignment < SECTOR_BYTES else 0

    @property
    def period(self) -> int:
        """The distance between the rows that a warp takes together."""
        row_bytes = self.problem.result.row_stride * self.problem.result.item_bytes
        return max(THREADS // 32, SECTOR_BYTES // math.gcd(SECTOR_BYTES, row_bytes))

    @property
    def rows_at_once(self) -> int:
        """Several rows take more registers, which pays only if they share an epilogue's reads."""
        most = min(self.tile.m // self.period, _MOST_ACCUMULATORS // self.run, 4)
        return most if self.problem.inputs else 1

    @cached_property
    def schedule(self) -> Schedule:
        sizes = self.problem.m, self.problem.n + max(0, self.overhang - 1)
        return Schedule.covering(sizes, self.problem.batch, *self.tile[:2])

    @property
    def shared_bytes(self) -> int:
        """Of `Staged`, before it is rounded up to 16."""
        (m, _, k), columns = self.tile, self.tile.n + self.overhang
        return 4 * (m * 4 * (ceil_div(k, 4) | 1) + k * (columns + columns // 32 + 1))

    @property
    def resident(self) -> int:
        """The compiler fills the registers that this leaves, and at times spills a few words."""
        (m, n, k), problem = self.tile, self.problem
        in_passing = self.rows_at_once * len(problem.outputs) + 3 * len(problem.inputs)
        held = max((k + in_passing) * self.run, (m + n) * k // THREADS)
        registers = held + _ADDRESSING_REGISTERS + (16 if problem.has_heavy_epilogue else 0)
        # Keeps the narrowest tile from spilling. Hopper's rates were fitted without it.
        registers += 0 if self.device.capabilities.has_wgmma else 2
        by_memory = self.device.shared_bytes // (self.shared_bytes + 1024)
        return min(65536 // (THREADS * registers), by_memory, 1536 // THREADS)

    def demand(self, rates: Rates) -> Demand:
        (m, n, k), problem, rate = self.tile, self.problem, rates.outer
        rows, columns = problem.m / self.schedule.down, n + self.overhang
        each_row = rate.fma_cycles * k * self.run + rate.broadcast_cycles * ceil_div(k, 4)
        each_row += rate.row_cycles + rate.result_cycles * self.run * len(problem.outputs)
        each_row += self.run * rate.input_cycles * len(problem.inputs)
        if problem.has_heavy_epilogue:
            each_row += self.run * rate.heavy_cycles
        busy = rows * each_row + rate.stage_cycles * (m + columns) * k / 32 + rate.block_cycles
        busy += self.period * (rate.fetch_cycles * k * self.run + rate.turn_cycles)
        alone = busy * (rate.lone_slowdown + (rate.edge_slowdown if self.overhang else 0))
        alone += rate.tile_latency
        step_bytes = k * problem.a.item_bytes
        return Demand(
            start_us=rate.start_us + rate.exposed_share * busy / rates.gpu.cycles_per_us,
            tiles=self.schedule.total,
            resident=self.resident,
            busy_cycles=busy,
            latency_cycles=alone,
            depth=k * rate.l2_share,
            written=(1, problem.n),
            readings=(Reading(problem.a, m, step_bytes), Reading(problem.b, columns, step_bytes)),
        )


def _build(choice: Choice, problem: Problem, device: Device) -> OuterPlan | None:
    legal = choice.tile.is_among((_HEIGHTS, _WIDTHS, (problem.k,))) and problem.k <= _DEEPEST
    if not (legal and problem.result.is_row_major):
        return None
    plan = OuterPlan(choice, problem, choice.method.lay_out(problem, 1, False), device)
    fits = plan.shared_bytes <= _STATIC_SHARED_BYTES and plan.resident > 0
    is_one_store = plan.run * problem.result.item_bytes <= 16
    return plan if fits and is_one_store and plan.schedule.total <= LARGEST_GRID else None


def _choices(
    problem: Problem, method: Method, device: Device, tile: Tile | None
) -> Iterator[Choice]:
    if problem.k > _DEEPEST or problem.n < _WIDTHS[0] // 2:
        return
    for m, n in itertools.product(
        useful_sizes(_HEIGHTS, problem.m), useful_sizes(_WIDTHS, problem.n)
    ):
        yield Choice(NAME, method, Tile(m, n, problem.k))


def _launch(plan: OuterPlan) -> Launch:
    problem = plan.problem
    settings: Settings = {
        "RESIDENT_BLOCKS": plan.resident,
        "ROWS_AT_ONCE": plan.rows_at_once,
        "OVERHANG": plan.overhang,
        "PERIOD": plan.period,
        "RESULT_RUN": math.gcd(problem.result.longest_run(plan.run), problem.n),
        "EVICT_RESULT_FIRST": plan.evicts_result_first,
    }
    grid, own = Grid(plan.schedule.total, THREADS), Component({}, settings)
    tiles = result_tiles(problem, plan.tile, plan.schedule)
    components = operands(problem.a, problem.b), tiles, epilogue(problem), own
    return make_launch("impls/outer_gemm.cu", plan.name, plan.device, grid, *components)


BACKEND = Backend(
    NAME,
    runs=lambda method, device: not method.uses_tensor_cores,
    choices=_choices,
    build=_build,
    demand=OuterPlan.demand,
    launch=_launch,
    takes_complex=False,
    takes_unlike_results=False,
)
