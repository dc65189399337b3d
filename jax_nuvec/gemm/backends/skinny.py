"""The kernel for a few rows by a quantised weight. A block's warps share its K."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from jax_nuvec.gemm.arguments import operands, result_tiles
from jax_nuvec.gemm.demand import Demand, Reading
from jax_nuvec.gemm.epilogue_source import epilogue
from jax_nuvec.gemm.matrix import CACHE_LINE, TMA_ALIGNMENT, ceil_div, round_up
from jax_nuvec.gemm.methods.base import Method
from jax_nuvec.gemm.methods.decoding import decoding_instructions
from jax_nuvec.gemm.packing import BLOCK_DEPTH, Packing
from jax_nuvec.gemm.plan import Backend, Choice, KernelPlan
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import LARGEST_GRID, Schedule, Tile, expected_tiles, useful_sizes
from jax_nuvec.runtime.arguments import Pointer
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Address, Launch
from jax_nuvec.runtime.rates import Rates
from jax_nuvec.runtime.source import Component, Grid, Settings, make_launch

NAME = "skinny"

_HEIGHTS, _WIDTHS, _WARPS = (8, 16, 32), (16, 32, 64), (4, 8, 16)
_WARPS_PER_SM = 4, 8, 12, 16
_MOST_ACCUMULATORS, _ADDRESSING_REGISTERS = 64, 56
_FEWEST_STAGES, _MOST_STAGES = 2, 4
_SCHEDULERS = 4


@dataclass(frozen=True)
class SkinnyPlan(KernelPlan):
    @property
    def packing(self) -> Packing:
        assert self.problem.b.packed
        return self.problem.b.packed.packing

    @property
    def warps(self) -> int:
        return self.choice.k_lanes

    @property
    def width(self) -> int:
        return self.tile.n * len(self.problem.weights)

    @property
    def stage_bytes(self) -> int:
        of_weights = self.width * (self.packing.column_bytes + self.packing.scale_bytes)
        return round_up(2 * self.tile.m * BLOCK_DEPTH + of_weights, CACHE_LINE)

    @property
    def steps(self) -> int:
        """Of one warp."""
        return ceil_div(self.problem.depth, self.warps * BLOCK_DEPTH)

    @property
    def stages(self) -> int:
        share = (self.device.shared_bytes + 1024) // self.choice.resident - 1024
        return min(share // (self.warps * self.stage_bytes), _MOST_STAGES, max(2, self.steps))

    @property
    def accumulators(self) -> int:
        return self.tile.m * self.width // 32

    @property
    def fits(self) -> bool:
        registers = self.accumulators + 3 * self.tile.m + _ADDRESSING_REGISTERS
        has_registers = 32 * self.warps * self.choice.resident * registers <= 65536
        shares = 4 * len(self.problem.weights) * self.tile.m * (self.tile.n + 4)
        has_memory = self.stages >= _FEWEST_STAGES and shares <= self.stages * self.stage_bytes
        return self.accumulators <= _MOST_ACCUMULATORS and has_registers and has_memory

    @cached_property
    def schedule(self) -> Schedule:
        """Tiles that read the same columns are neighbours."""
        return Schedule.of_product(self.problem, *self.tile[:2], group_rows=self.problem.m)

    def demand(self, rates: Rates) -> Demand:
        """Instructions are counted, and their rates are from int4, int8 and MXFP4 on an H100."""
        (m, n, k), problem, packing = self.tile, self.problem, self.packing
        for_16_columns = (
            32 * decoding_instructions(packing) + 2.5 * m + packing.groups * (4 + m / 2)
        )
        step = self.width / 16 * for_16_columns + self.stage_bytes / 128 + 60
        # Few warps leave a scheduler idle while they wait, and each adds a share to the last sum.
        cycles_per_instruction = 1.2 + _SCHEDULERS / (self.warps * self.choice.resident)
        issuing = cycles_per_instruction * step * ceil_div(problem.depth, k) / _SCHEDULERS
        latency = rates.gpu.load_latency
        rows = min(m, ceil_div(problem.m, problem.batch[0]) if problem.groups else m)
        return Demand(
            start_us=rates.mma.start_us,
            tiles=expected_tiles(problem, m, n),
            resident=self.choice.resident,
            busy_cycles=issuing + 8 * self.warps * m,
            latency_cycles=latency + self.steps * max(3 * step, latency / self.stages),
            depth=problem.depth * rates.mma.l2_share,
            written=(1, n),
            readings=(
                Reading(problem.a, rows, 2 * k),
                Reading(problem.b, n, 2 * k, len(problem.weights)),
            ),
        )


def _build(choice: Choice, problem: Problem, device: Device) -> SkinnyPlan | None:
    a = problem.a
    is_readable = a.is_row_major and a.longest_run(8) * a.item_bytes == TMA_ALIGNMENT
    if not (problem.b.packed and is_readable) or problem.second:
        return None
    if not choice.tile.is_among((_HEIGHTS, _WIDTHS, (BLOCK_DEPTH,))) or problem.reductions:
        return None
    plan = SkinnyPlan(choice, problem, choice.method.lay_out(problem, 1, False), device)
    return plan if plan.fits and plan.schedule.total <= LARGEST_GRID else None


def _choices(
    problem: Problem, method: Method, device: Device, tile: Tile | None
) -> Iterator[Choice]:
    if not problem.b.packed:
        return
    heights = useful_sizes(_HEIGHTS, problem.m)
    for m, n, warps in itertools.product(heights, useful_sizes(_WIDTHS, problem.n), _WARPS):
        for resident in (x // warps for x in _WARPS_PER_SM if x % warps == 0):
            yield Choice(NAME, method, Tile(m, n, BLOCK_DEPTH), k_lanes=warps, resident=resident)


def _launch(plan: SkinnyPlan) -> Launch:
    problem = plan.problem
    settings: Settings = {
        "Factor": problem.a.dtype,
        "GATHERS_A": problem.gathers,
        "WEIGHTS": len(problem.weights),
        "STAGES": plan.stages,
        "STAGE_BYTES": plan.stage_bytes,
        "RESIDENT_BLOCKS": plan.choice.resident,
    }
    grid = Grid(plan.schedule.total, 32 * plan.warps, plan.warps * plan.stages * plan.stage_bytes)
    indices = Address(problem.groups.buffer + 1 if problem.groups and problem.gathers else 0)
    own = Component({"indices": Pointer("const int", indices)}, settings)
    tiles = result_tiles(problem, plan.tile, plan.schedule)
    components = operands(problem.a, problem.b), plan.workspace.main_loop, tiles, epilogue(problem)
    return make_launch("impls/skinny_gemm.cu", plan.name, plan.device, grid, *components, own)


BACKEND = Backend(
    NAME,
    runs=lambda method, device: method.decodes,
    choices=_choices,
    build=_build,
    demand=SkinnyPlan.demand,
    launch=_launch,
    has_every_loader=True,
    takes_groups=True,
    takes_complex=False,
)
