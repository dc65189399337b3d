"""Plans for kernels/direct_gemm.cu. Its tile is one thread's: results, and values of K a pass."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from jax_nuvec.planning import rates
from jax_nuvec.planning.demand import Demand, Reading
from jax_nuvec.planning.plan import Choice, KernelPlan, Method, Schedule, Tile, useful_sizes
from jax_nuvec.planning.problem import CACHE_LINE, Matrix, Problem, ceil_div, power_of_two_from
from jax_nuvec.planning.workspace import lay_out
from jax_nuvec.runtime.device import Device

NAME = "direct"
THREADS = 256

_SIZES = 1, 2, 4, 8
_SUM_BLOCK = 32
_ADDRESSING_REGISTERS = 24
_LARGEST_GRID = 2**31 - 1


@dataclass(frozen=True)
class DirectPlan(KernelPlan):
    @cached_property
    def schedule(self) -> Schedule:
        return Schedule.covering(self.problem.result, self.problem.batch, *self.tile[:2])

    @property
    def blocks(self) -> int:
        return ceil_div(self.schedule.total * self.choice.k_lanes, THREADS)

    @cached_property
    def runs(self) -> tuple[int, ...]:
        """Elements in each load of A and of B."""
        sides = zip((self.problem.a, self.problem.b), self.tile[:2], strict=True)
        return tuple(x.longest_run(self.tile.k if x.is_row_major else lines) for x, lines in sides)

    @cached_property
    def k_run(self) -> int:
        """Neighbouring values of K that go to one thread."""
        sides = zip((self.problem.a, self.problem.b), self.runs, strict=True)
        return max(run if x.is_row_major else 1 for x, run in sides)

    @property
    def k_fastest(self) -> bool:
        return max(self.problem.a, self.problem.b, key=lambda x: x.rows).is_row_major

    @property
    def passes(self) -> int:
        return ceil_div(self.problem.depth, self.tile.k * self.choice.k_lanes)

    @property
    def is_compensated(self) -> bool:
        return self.problem.a.dtype == "f32" and self.passes * self.tile.k > _SUM_BLOCK

    @cached_property
    def registers(self) -> int:
        """An estimate, a little above what the compiler needs."""
        (m, n, k), item_bytes = self.tile, self.problem.a.item_bytes
        sides = zip((m, n), self.runs, strict=True)
        loaded = sum(lines * k // run * ceil_div(run * item_bytes, 4) for lines, run in sides)
        return m * n * (1 + self.is_compensated) + loaded + 2 * (m + n) + _ADDRESSING_REGISTERS

    @property
    def resident(self) -> int:
        return min(65536 // (THREADS * self.registers), 8)

    def _lines_per_load(self, operand: Matrix, lines: int, run: int, tiles: float) -> float:
        """How many cache lines a warp's load touches, if it spans this many tiles' lines."""
        k_lanes = self._k_lanes_in_warp
        matrices = max(1, 32 / k_lanes / (self.schedule.down * self.schedule.across))
        rows: float
        width: float
        if operand.is_row_major:
            rows, width, pitch = tiles, k_lanes * self.k_run, lines * operand.row_stride
        else:
            rows, width, pitch = k_lanes, tiles * lines, self.k_run * operand.column_stride
        per_row = max(1, width * operand.item_bytes / CACHE_LINE)
        touched = max(per_row, rows * min(per_row, pitch * operand.item_bytes / CACHE_LINE))
        matrix_lines = operand.rows * operand.columns * operand.item_bytes / CACHE_LINE
        return max(1, matrices * min(touched, matrix_lines), run * operand.item_bytes / 8)

    @property
    def _k_lanes_in_warp(self) -> int:
        k_lanes = self.choice.k_lanes
        return min(k_lanes, 32) if self.k_fastest else max(1, 32 * k_lanes // THREADS)

    def demand(self) -> Demand:
        (m, n, k), problem, rate, schedule = self.tile, self.problem, rates.Direct, self.schedule
        k_lanes, item_bytes = self.choice.k_lanes, problem.a.item_bytes

        def spanned(tiles: float) -> tuple[float, float]:
            """Tiles down and across one matrix, among this many in a row."""
            return min(schedule.down, max(1, tiles / schedule.across)), min(schedule.across, tiles)

        in_warp = spanned(32 / self._k_lanes_in_warp)
        loads = [lines * k / run for lines, run in zip((m, n), self.runs, strict=True)]
        touched = map(self._lines_per_load, (problem.a, problem.b), (m, n), self.runs, in_warp)
        l1 = rate.line_cycles * sum(map(math.prod, zip(loads, touched, strict=True)))
        widening = (m + n) * k * (item_bytes == 2)
        issue = (
            rate.fma_cycles * (m * n * k + widening)
            + rate.load_cycles * sum(loads)
            + rate.pass_cycles
        )
        stores = m * n / problem.result.longest_run(n)
        row_lines = in_warp[1] * n * problem.result.item_bytes / CACHE_LINE
        lines_apart = m * problem.n * problem.result.item_bytes / CACHE_LINE
        store_lines = max(
            1, 32 / self._k_lanes_in_warp / in_warp[1] * min(max(1, row_lines), lines_apart)
        )
        ending = (
            m
            * n
            * (rate.shuffle_cycles * math.log2(k_lanes) + rate.input_cycles * len(problem.inputs))
        )
        ending += (
            stores
            * (
                rate.store_cycles
                + rate.store_line_cycles * store_lines
                + rate.gapped_store_cycles * (stores > m)
            )
            + rate.setup_cycles
        )
        warp_cycles = self.passes * (max(l1, issue) + rate.overlap_loss * min(l1, issue)) + ending
        tiles = min(THREADS / k_lanes, schedule.total)
        down, across = spanned(tiles)
        matrices = tiles / (down * across)
        row_bytes = k_lanes * k * item_bytes
        shared_sums = m * n * (k_lanes // self._k_lanes_in_warp - 1)
        return Demand(
            start_us=rate.start_us,
            tiles=self.blocks,
            resident=self.resident * rate.residency,
            busy_cycles=warp_cycles * THREADS / 32,
            latency_cycles=self.passes * rate.pass_latency
            + warp_cycles * rate.lone_slowdown
            + shared_sums * rate.barrier_latency
            + rate.tile_latency,
            depth=matrices * problem.depth * rate.l2_share,
            readings=(
                Reading(problem.a, down * m, row_bytes),
                Reading(problem.b, across * n, row_bytes),
            ),
        )


def build(choice: Choice, problem: Problem, device: Device) -> DirectPlan | None:
    """None if the kernel cannot run this way."""
    (m, n, k), result = choice.tile, problem.result
    legal = m in _SIZES and n in _SIZES and _SUM_BLOCK % k == 0 and THREADS % choice.k_lanes == 0
    if not legal or m * n > 32 or not result.is_row_major:
        return None
    plan = DirectPlan(choice, problem, lay_out(problem, Method.FMA))
    return plan if plan.resident > 0 and plan.blocks <= _LARGEST_GRID else None


def choices(
    problem: Problem, method: Method, device: Device, tile: Tile | None
) -> Iterator[Choice]:
    if not problem.result.is_row_major:
        return
    heights, widths = useful_sizes(_SIZES, problem.m), useful_sizes(_SIZES, problem.n)
    for m, n in itertools.product(heights, widths):
        tiles = Schedule.covering(problem.result, problem.batch, m, n).total
        # Enough lanes to fill the GPU, and at least enough to read K-major rows in whole sectors.
        filling = power_of_two_from(device.multiprocessors * THREADS // tiles, 1, THREADS)
        deepest = power_of_two_from(problem.k // 4, 1, THREADS)
        loaded_values = 128 // problem.a.item_bytes
        for k_lanes in sorted(
            {min(lanes, deepest) for lanes in (filling, max(filling, 8), max(filling, 32))}
        ):
            longest = min(
                _SUM_BLOCK, power_of_two_from(2 * loaded_values // (m + n) + 1, 2, 64) // 2
            )
            k = power_of_two_from(ceil_div(problem.k, k_lanes), 1, longest)
            yield Choice(NAME, method, Tile(m, n, k), k_lanes=k_lanes)
