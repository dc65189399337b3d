"""The kernel that multiplies straight from global memory, without tensor cores.

Its tile is one thread's: results, and values of K in a pass.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jax_nuvec.gemm.arguments import DIRECT_THREADS as THREADS
from jax_nuvec.gemm.arguments import direct_tiles, operands
from jax_nuvec.gemm.demand import Demand, Reading
from jax_nuvec.gemm.epilogue_source import epilogue
from jax_nuvec.gemm.matrix import CACHE_LINE, Embedding, Matrix, ceil_div, power_of_two_from
from jax_nuvec.gemm.methods.base import Method
from jax_nuvec.gemm.plan import Backend, Choice, KernelPlan
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import LARGEST_GRID, Schedule, Tile, useful_sizes
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Launch
from jax_nuvec.runtime.rates import Rates
from jax_nuvec.runtime.source import Component, Settings, make_launch

NAME = "direct"

_SIZES = 1, 2, 4, 8
_SUM_BLOCK = 32
# What a thread may hold in registers of both operands.
_BYTES_PER_PASS = 256
_ADDRESSING_REGISTERS = 24
_SPARE_THREADS_PER_SM = 8192
_TINY_TERMS = 2**18


def _block(operand: Matrix) -> Embedding:
    return operand.embedding or Embedding()


def _spacing(operand: Matrix) -> int:
    """Elements of memory for each of the operand's, along its contiguous axis."""
    along = _block(operand).columns if operand.is_row_major else _block(operand).rows
    return 2 // along if operand.embedding else 1


def _can_store(result: Matrix) -> bool:
    """A complex result may have only one orientation, so it is stored either way."""
    return result.is_row_major or result.embedding is not None


@dataclass(frozen=True)
class DirectPlan(KernelPlan):
    @cached_property
    def schedule(self) -> Schedule:
        return Schedule.of_product(self.problem, *self.tile[:2])

    @property
    def blocks(self) -> int:
        return ceil_div(self.schedule.total * self.choice.k_lanes, THREADS)

    @cached_property
    def runs(self) -> tuple[int, ...]:
        """Elements in each load of A and of B."""
        sides = zip((self.problem.a, self.problem.b), self.tile[:2], strict=True)
        extents = ((x, self.tile.k if x.is_row_major else rows) for x, rows in sides)
        return tuple(x.longest_run(extent * _spacing(x)) for x, extent in extents)

    @cached_property
    def k_run(self) -> int:
        """Neighbouring values of K that go to one thread."""
        sides = zip((self.problem.a, self.problem.b), self.runs, strict=True)
        return max(run // _spacing(x) if x.is_row_major else _block(x).columns for x, run in sides)

    @property
    def k_fastest(self) -> bool:
        """Whether neighbouring threads go along K, as they should if the larger operand does.

        Tiny products gain more by adding within a warp than by reading in order.
        """
        problem = self.problem
        terms = problem.matrices * problem.m * problem.n * problem.depth
        is_tiny = self.choice.k_lanes <= 32 and terms <= _TINY_TERMS
        return is_tiny or max(problem.a, problem.b, key=lambda x: x.rows).is_row_major

    @property
    def passes(self) -> int:
        return ceil_div(self.problem.depth, self.tile.k * self.choice.k_lanes)

    @property
    def is_compensated(self) -> bool:
        return self.problem.wider.dtype == "f32" and self.passes * self.tile.k > _SUM_BLOCK

    @cached_property
    def registers(self) -> int:
        """An estimate, a little above what the compiler needs."""
        m, n, _ = self.tile
        sides = zip(self._loads, self.runs, (self.problem.a, self.problem.b), strict=True)
        loaded = sum(loads * ceil_div(run * x.item_bytes, 4) for loads, run, x in sides)
        accumulators = m * n * (2 if self.is_compensated else 1)
        return accumulators + loaded + 2 * (m + n) + _ADDRESSING_REGISTERS

    @property
    def resident(self) -> int:
        return min(65536 // (THREADS * self.registers), 8)

    def _cache_lines_per_load(self, operand: Matrix, extent: int, run: int, tiles: float) -> float:
        """How many cache lines a warp's load touches, if it spans this many tiles."""
        k_lanes = self._k_lanes_in_warp
        matrices = max(1, 32 / k_lanes / (self.schedule.down * self.schedule.across))
        rows: float
        width: float
        if operand.is_row_major:
            rows, width, pitch = tiles, k_lanes * self.k_run, extent * operand.row_stride
        else:
            rows, width, pitch = k_lanes, tiles * extent, self.k_run * operand.column_stride
        per_row = max(1, width * operand.item_bytes / CACHE_LINE)
        touched = max(per_row, rows * min(per_row, pitch * operand.item_bytes / CACHE_LINE))
        matrix_lines = operand.rows * operand.columns * operand.item_bytes / CACHE_LINE
        return max(1, matrices * min(touched, matrix_lines), run * operand.item_bytes / 8)

    @property
    def _k_lanes_in_warp(self) -> int:
        k_lanes = self.choice.k_lanes
        return min(k_lanes, 32) if self.k_fastest else max(1, 32 * k_lanes // THREADS)

    def _spanned(self, tiles: float) -> tuple[float, float]:
        """Tiles down and across one matrix, among this many in a row."""
        down, across, *_ = self.schedule
        return min(down, max(1, tiles / across)), min(across, tiles)

    @property
    def _loads(self) -> list[int]:
        """Of A and of B, by a thread in one pass."""
        sides = zip((self.problem.a, self.problem.b), self.tile[:2], self.runs, strict=True)
        return [
            rows * self.tile.k // (2 if x.embedding == (2, 2) else 1) // run
            for x, rows, run in sides
        ]

    def _pass_cycles(self, rate: Any) -> float:
        """For one warp."""
        (m, n, k), problem = self.tile, self.problem
        in_warp = self._spanned(32 / self._k_lanes_in_warp)
        loads = self._loads
        touched = map(
            self._cache_lines_per_load, (problem.a, problem.b), (m, n), self.runs, in_warp
        )
        l1 = rate.line_cycles * sum(map(math.prod, zip(loads, touched, strict=True)))
        conversions = k * (m * (problem.a.item_bytes == 2) + n * (problem.b.item_bytes == 2))
        arithmetic = m * n * k + conversions
        issue = rate.fma_cycles * arithmetic + rate.load_cycles * sum(loads) + rate.pass_cycles
        return max(l1, issue) + rate.overlap_loss * min(l1, issue)

    def _ending_cycles(self, rate: Any) -> float:
        """For one warp to add its lanes' shares and store them."""
        (m, n, _), result = self.tile, self.problem.result
        tiles = 32 / self._k_lanes_in_warp
        _, across = self._spanned(tiles)
        row_lines = max(1, across * n * result.item_bytes / CACHE_LINE)
        lines_apart = m * result.columns * result.item_bytes / CACHE_LINE
        lines = max(1, tiles / across * min(row_lines, lines_apart))
        stores = m * n / result.longest_run(n)
        each_store = rate.store_cycles + rate.store_line_cycles * lines
        if stores > m:
            each_store += rate.gapped_store_cycles + rate.gapped_line_cycles * lines
        each_sum = rate.shuffle_cycles * math.log2(self.choice.k_lanes)
        each_sum += rate.input_cycles * len(self.problem.inputs)
        return m * n * each_sum + stores * each_store * len(self.problem.results)

    def demand(self, rates: Rates) -> Demand:
        (m, n, k), problem, rate = self.tile, self.problem, rates.direct
        k_lanes = self.choice.k_lanes
        warp_cycles = self.passes * self._pass_cycles(rate) + self._ending_cycles(rate)
        warp_cycles += rate.setup_cycles
        shared_sums = m * n * (k_lanes // self._k_lanes_in_warp - 1)
        waits = self.passes * rate.pass_latency + shared_sums * rate.barrier_latency
        waits += (rate.reduction_latency if shared_sums else 0) + rate.code_latency * m * n * k
        waits += rate.load_latency * self.passes * sum(self._loads)
        tiles = min(THREADS / k_lanes, self.schedule.total)
        down, across = self._spanned(tiles)
        step_bytes = k_lanes * k * problem.a.item_bytes
        return Demand(
            start_us=rate.start_us,
            tiles=self.blocks,
            resident=self.resident * rate.residency,
            busy_cycles=warp_cycles * THREADS / 32 + rate.block_cycles,
            latency_cycles=waits + warp_cycles * rate.lone_slowdown + rate.tile_latency,
            depth=tiles / (down * across) * problem.depth * rate.l2_share,
            written=(m, across * n),
            readings=(
                Reading(problem.a, down * m, step_bytes),
                Reading(problem.b, across * n, step_bytes),
            ),
        )


def _build(choice: Choice, problem: Problem, device: Device) -> DirectPlan | None:
    (m, n, k), result = choice.tile, problem.result
    legal = m in _SIZES and n in _SIZES and _SUM_BLOCK % k == 0 and THREADS % choice.k_lanes == 0
    holds_whole_values = n % _block(problem.b).rows == k % _block(problem.b).columns == 0
    if not (legal and holds_whole_values and m * n <= 32 and _can_store(result)):
        return None
    plan = DirectPlan(choice, problem, choice.method.lay_out(problem, 1, False), device)
    return plan if plan.resident > 0 and plan.blocks <= LARGEST_GRID else None


def _choices(
    problem: Problem, method: Method, device: Device, tile: Tile | None
) -> Iterator[Choice]:
    if not _can_store(problem.result):
        return
    heights, widths = useful_sizes(_SIZES, problem.m), useful_sizes(_SIZES, problem.n)
    for m, n in itertools.product(heights, widths):
        tiles = Schedule.of_product(problem, m, n).total
        # With threads to spare, the smallest tiles only leave each with fewer loads in flight.
        has_spare = tiles > _SPARE_THREADS_PER_SM * device.multiprocessors
        if has_spare and m * n < min(4, heights[-1] * widths[-1]):
            continue
        # Enough lanes to fill the GPU, and at least enough to read K-major rows in whole sectors.
        filling = power_of_two_from(device.multiprocessors * THREADS // tiles, 1, THREADS)
        deepest = power_of_two_from(problem.k // 4, 1, THREADS)
        lane_counts = {min(max(filling, fewest), deepest) for fewest in (1, 8, 32)}
        affordable = _BYTES_PER_PASS // problem.wider.item_bytes // (m + n)
        longest = min(_SUM_BLOCK, power_of_two_from(affordable + 1, 2, 64) // 2)
        for k_lanes in sorted(lane_counts):
            k = power_of_two_from(ceil_div(problem.k, k_lanes), _block(problem.b).columns, longest)
            yield Choice(NAME, method, Tile(m, n, k), k_lanes=k_lanes)


def _launch(plan: DirectPlan) -> Launch:
    problem = plan.problem
    settings: Settings = {
        "RESIDENT_BLOCKS": plan.resident,
        "K_FASTEST": plan.k_fastest,
        "K_RUN": plan.k_run,
        "K_RUNS": plan.tile.k // plan.k_run,
        "A_RUN": plan.runs[0],
        "B_RUN": plan.runs[1],
        "COMPENSATED": plan.is_compensated,
    }
    grid, tiles = direct_tiles(problem, plan.tile, plan.choice.k_lanes)
    own = Component({}, settings)
    components = operands(problem.a, problem.b), tiles, epilogue(problem), own
    return make_launch("impls/direct_gemm.cu", plan.name, plan.device, grid, *components)


BACKEND = Backend(
    NAME,
    runs=lambda method, device: not method.uses_tensor_cores,
    choices=_choices,
    build=_build,
    demand=DirectPlan.demand,
    launch=_launch,
)
