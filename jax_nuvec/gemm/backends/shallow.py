"""The kernel for a short K and unaligned rows, by mma.sync. A block's tile holds all of K."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from jax_nuvec.gemm.arguments import operands, result_tiles
from jax_nuvec.gemm.demand import Demand, Reading
from jax_nuvec.gemm.epilogue_source import epilogue
from jax_nuvec.gemm.matrix import SECTOR_BYTES, TMA_ALIGNMENT, Matrix, ceil_div, round_up
from jax_nuvec.gemm.methods.base import Method
from jax_nuvec.gemm.methods.plain import NATIVE
from jax_nuvec.gemm.passes.repack import repacked
from jax_nuvec.gemm.plan import Backend, Choice, KernelPlan
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import LARGEST_NARROW_INDEX, WARP_TILE_M, Schedule, Tile, useful_sizes
from jax_nuvec.gemm.workspace import Workspace
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Launch
from jax_nuvec.runtime.rates import Rates
from jax_nuvec.runtime.source import Component, Grid, Settings, make_launch

NAME = "shallow"

_WARPS = 8
_PANEL, _PIECE, _DEEPEST = 32, 8, 128
_WIDTHS = range(32, 641, 32)
# Wider tiles measure slower, unless one takes whole rows.
_USUAL_WIDTH, _WIDEST_ROW = 128, 256
_MOST_WARP_TILES = 3
# Up to this K, sharing fragments of B saves less than a taller tile's stores lose.
_DEEPEST_FOR_ONE_WARP_TILE = 64
# For addresses and B. With more blocks than this, the compiler would spill them.
_OTHER_REGISTERS, _MOST_RESIDENT = 52, 2
# Beside the elements that wait to be staged.
_STAGING_REGISTERS, _MOST_REGISTERS = 32, 248
_CHUNK_BYTES = 64
# An SM's cycles: for an mma.sync, a fragment of B, and a chunk.
_MMA_CYCLES, _FETCH_CYCLES, _STORE_CYCLES = 1.64, 0.79, 6.9
# For a value of K in a warp tile, for its rows' two ends, and for a warp's load of a whole input.
_LOAD_CYCLES, _EDGE_CYCLES, _WHOLE_INPUT_CYCLES = 1.05, 101, 8
# For a warp's load that passes through registers, a cp.async of less than a piece, and a warp.
_ELEMENT_CYCLES, _RUN_CYCLES, _SETUP_CYCLES = 1.19, 0.39, 6.8
# As multiples of the mma kernel's start, and of the GPU's latency.
_START_FACTOR, _LATENCY_FACTOR = 1.09, 0.74
# Of a tile's cycles: those that do not overlap the wait for its loads, and those for which memory
# is not kept busy as the grid starts and ends.
_EXPOSED_SHARE, _RAMP_SHARE = 0.66, 0.35


def _period(problem: Problem) -> int:
    """The distance between the rows that a warp takes together."""
    row_bytes = problem.result.row_stride * problem.result.item_bytes
    return max(_WARPS, SECTOR_BYTES // math.gcd(SECTOR_BYTES, row_bytes))


def _heights(problem: Problem) -> range:
    step = WARP_TILE_M * _period(problem)
    return range(step, _MOST_WARP_TILES * step + 1, step)


def _overhang(problem: Problem) -> int:
    """The columns to the left of its tile that a block stages, since a row may start there."""
    return SECTOR_BYTES // problem.result.item_bytes


def _covered_columns(problem: Problem) -> int:
    return problem.n + _overhang(problem) - 1


def _run(operand: Matrix) -> int:
    """The neighbours along K that one load can take."""
    return operand.longest_run(_PIECE) if operand.is_row_major else 1


@dataclass(frozen=True)
class ShallowPlan(KernelPlan):
    @cached_property
    def runs(self) -> tuple[int, ...]:
        """Of A and of B. A copy's rows are padded with zeros to whole pieces."""
        sides = (self.problem.a, self.workspace.a), (self.problem.b, self.workspace.b)
        return tuple(_run(given) if given == used else _PIECE for given, used in sides)

    @property
    def stages_a(self) -> bool:
        return self.runs[0] < _PIECE

    @property
    def warps(self) -> int:
        """More of them share a staged A."""
        return _period(self.problem) if self.stages_a else _WARPS

    @property
    def _staged_rows(self) -> tuple[int, int]:
        return self.tile.m * self.stages_a, self.tile.n + _overhang(self.problem)

    def _loads(self, *runs: int) -> int:
        """By each thread, to stage the operands that have such runs."""
        sides = zip(self._staged_rows, self.runs, strict=True)
        threads = 32 * self.warps
        return sum(ceil_div(x * self.tile.k, run * threads) for x, run in sides if run in runs)

    @property
    def warp_tiles(self) -> int:
        """That a warp multiplies by each fragment of B."""
        return self.tile.m // _heights(self.problem).step

    @cached_property
    def schedule(self) -> Schedule:
        sizes = self.problem.m, _covered_columns(self.problem)
        return Schedule.covering(sizes, self.problem.batch, *self.tile[:2])

    @property
    def shared_bytes(self) -> int:
        return sum(self._staged_rows) * self.tile.k * self.problem.b.item_bytes

    @cached_property
    def resident(self) -> int:
        problem = self.problem
        for_each_tile = self.tile.k // 4 + 6 * len(problem.outputs) + 12 * len(problem.inputs)
        registers = self.warp_tiles * for_each_tile + _OTHER_REGISTERS
        registers += 16 * (len(problem.inputs) + problem.has_heavy_epilogue)
        registers = round_up(max(registers, self._loads(1) + _STAGING_REGISTERS), 8)
        by_registers = 65536 // (32 * self.warps * registers) * (registers <= _MOST_REGISTERS)
        return min(by_registers, self.device.blocks_that_fit(self.shared_bytes), _MOST_RESIDENT)

    def _stripe_cycles(self, rates: Rates) -> float:
        """For a warp's rows, along the whole tile."""
        (m, _, k), problem, (down, across, *_) = self.tile, self.problem, self.schedule
        chunk = _CHUNK_BYTES // problem.result.item_bytes
        products = chunk // 8 * k // 16
        each_result = sum(_WHOLE_INPUT_CYCLES if x.is_whole else 1 for x in problem.inputs)
        each_result += problem.has_heavy_epilogue * rates.outer.heavy_cycles
        stores = problem.m / (m * down) * len(problem.outputs)
        each_tile = stores * _STORE_CYCLES + chunk / 2 * each_result
        tensor = self.warp_tiles * products * _MMA_CYCLES
        others = products * _FETCH_CYCLES + self.warp_tiles * each_tile
        each_chunk = max(tensor, others) + rates.mma.overlap_loss * min(tensor, others)
        besides = self.warp_tiles * (k * _LOAD_CYCLES + _EDGE_CYCLES / across)
        return _covered_columns(problem) / across / chunk * each_chunk + besides

    def demand(self, rates: Rates) -> Demand:
        (m, n, k), problem, period = self.tile, self.problem, _period(self.problem)
        busy = period * self._stripe_cycles(rates)
        busy += self.shared_bytes / rates.gpu.sm_bytes_per_cycle
        staging = self._loads(1) * _ELEMENT_CYCLES + self._loads(2, 4) * _RUN_CYCLES
        busy += self.warps * (_SETUP_CYCLES + staging)
        step_bytes, wait = k * problem.a.item_bytes, _LATENCY_FACTOR * rates.gpu.load_latency
        ramp_us = _RAMP_SHARE * busy / rates.gpu.cycles_per_us
        return Demand(
            start_us=_START_FACTOR * rates.mma.start_us + ramp_us,
            tiles=self.schedule.total,
            resident=self.resident,
            busy_cycles=busy,
            latency_cycles=busy * _EXPOSED_SHARE + period // self.warps * wait,
            depth=problem.k * rates.outer.l2_share,
            written=(1, problem.n),
            readings=(
                Reading(self.workspace.a, m, step_bytes),
                Reading(self.workspace.b, n, step_bytes),
            ),
        )


def _serves(problem: Problem) -> bool:
    result = problem.result
    is_unaligned = min(x.alignment for x in (problem.a, problem.b, result)) < TMA_ALIGNMENT
    are_alike = all(replace(x, buffer=result.buffer) == result for x in problem.results)
    is_plain = are_alike and not (problem.part_depth or problem.reductions)
    return is_unaligned and is_plain and result.is_row_major and problem.k <= _DEEPEST


def _build(choice: Choice, problem: Problem, device: Device) -> ShallowPlan | None:
    sizes = _heights(problem), _WIDTHS, (round_up(problem.k, _PANEL),)
    if not (_serves(problem) and choice.tile.is_among(sizes)):
        return None
    workspace = Workspace(problem.a, problem.b)
    if choice.alignment > 1:
        workspace = repacked(problem, TMA_ALIGNMENT, b_k_major=True, a_k_major=True)
    plan = ShallowPlan(choice, problem, workspace, device)
    is_small = max(problem.m, problem.n, plan.schedule.total) <= LARGEST_NARROW_INDEX
    return plan if is_small and plan.resident > 0 else None


def _choices(
    problem: Problem, method: Method, device: Device, tile: Tile | None
) -> Iterator[Choice]:
    if not _serves(problem) or problem.n < _WIDTHS[0]:
        return
    columns = _covered_columns(problem)
    counts = ceil_div(columns, _USUAL_WIDTH), *[1] * (columns <= _WIDEST_ROW)
    alignments = TMA_ALIGNMENT, *[1] * (min(_run(problem.a), _run(problem.b)) < _PIECE)
    heights = useful_sizes(_heights(problem), problem.m)
    for m in heights if problem.k > _DEEPEST_FOR_ONE_WARP_TILE else heights[:1]:
        down = ceil_div(problem.m, m) * problem.matrices
        # A small product's widths give each SM one block, or as many as it holds.
        filling = (blocks * device.multiprocessors // down for blocks in (1, _MOST_RESIDENT))
        widths = {round_up(ceil_div(columns, x), _WIDTHS.step) for x in (*counts, *filling) if x}
        for n, alignment in itertools.product(sorted(widths), alignments):
            if n <= _WIDEST_ROW:
                yield Choice(
                    NAME, method, Tile(m, n, round_up(problem.k, _PANEL)), alignment=alignment
                )


def _launch(plan: ShallowPlan) -> Launch:
    problem = plan.problem
    settings: Settings = {
        "RESIDENT_BLOCKS": plan.resident,
        "PERIOD": _period(problem),
        "STAGES_A": plan.stages_a,
        "A_RUN": plan.runs[0],
        "B_RUN": plan.runs[1],
        "EVICT_RESULT_FIRST": plan.evicts_result_first,
    }
    grid, own = (
        Grid(plan.schedule.total, 32 * plan.warps, plan.shared_bytes),
        Component({}, settings),
    )
    tiles = result_tiles(problem, plan.tile, plan.schedule)
    components = operands(plan.workspace.a, plan.workspace.b), tiles, epilogue(problem), own
    return make_launch("impls/shallow_gemm.cu", plan.name, plan.device, grid, *components)


BACKEND = Backend(
    NAME,
    runs=lambda method, device: method is NATIVE,
    choices=_choices,
    build=_build,
    demand=ShallowPlan.demand,
    launch=_launch,
    takes_complex=False,
    takes_unlike_results=False,
)
