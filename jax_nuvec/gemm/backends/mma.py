"""The kernel for Ampere and Ada, and for unaligned operands on Hopper: cp.async and mma.sync."""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from jax_nuvec.gemm.arguments import operands, result_tiles, store_settings
from jax_nuvec.gemm.demand import Demand, Reading
from jax_nuvec.gemm.epilogue_source import epilogue
from jax_nuvec.gemm.matrix import CACHE_LINE, TMA_ALIGNMENT, Matrix, ceil_div, round_up
from jax_nuvec.gemm.methods.base import Method, MmaLoop
from jax_nuvec.gemm.methods.tf32x3 import TF32X3
from jax_nuvec.gemm.passes.fix_up import TILE_SIDES, FixUp, WholeTiles
from jax_nuvec.gemm.passes.repack import repacked
from jax_nuvec.gemm.plan import Backend, Choice, KernelPlan
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import (
    LARGEST_NARROW_INDEX,
    WARP_TILE_M,
    Schedule,
    Tile,
    expected_tiles,
    shifted_staging_bytes,
    subtile_n,
    tensor_core_schedule,
    useful_sizes,
)
from jax_nuvec.gemm.triangle import TriangularSchedule
from jax_nuvec.gemm.workspace import Pass, Workspace
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Launch
from jax_nuvec.runtime.rates import Rates
from jax_nuvec.runtime.source import Component, Grid, make_launch

NAME = "mma"

_MOST_STAGES = 4
_RASTER_GROUP_ROWS = 2048
_ADDRESSING_REGISTERS = 48
_MOST_REGISTERS = 255


def _loop_of(method: Method) -> MmaLoop:
    assert method.mma
    return method.mma


@dataclass(frozen=True)
class MmaPlan(KernelPlan):
    @cached_property
    def schedule(self) -> Schedule | TriangularSchedule:
        m, n, _ = self.tile
        return tensor_core_schedule(self.problem, m, n, _RASTER_GROUP_ROWS // m)

    @cached_property
    def warp_tile(self) -> tuple[int, int]:
        """At most 64 × 64, and smaller where that gives the block four warps."""
        m, n, _ = self.tile
        if fixed := _loop_of(self.method).warp_tile:
            return fixed
        down = max(min(2 if n > 16 else 4, m // 16), m // 64)
        return m // down, n // max(min(4 // down, n // 16), n // 64)

    @property
    def threads(self) -> int:
        return self.tile.m * self.tile.n // (self.warp_tile[0] * self.warp_tile[1]) * 32

    @cached_property
    def piece_bytes(self) -> tuple[int, ...]:
        """Of each load of A and of B. A repacked operand's rows are padded with zeros."""

        def piece(given: Matrix, used: Matrix) -> int:
            if self.problem.is_ragged_in_k and used.is_row_major:
                return given.item_bytes  # A group may start anywhere.
            return given.longest_run(8) * given.item_bytes if given == used else TMA_ALIGNMENT

        return piece(self.problem.a, self.workspace.a), piece(self.problem.b, self.workspace.b)

    @property
    def _staged_bytes(self) -> tuple[int, int]:
        (m, n, k), problem = self.tile, self.problem
        return m * k * problem.a.item_bytes, n * k * problem.b.item_bytes

    @property
    def spare_bytes(self) -> tuple[int, ...]:
        """What the loaders of A and of B need in a stage, besides the operands."""
        return 0, 0

    @property
    def peeled_depth(self) -> int:
        """The values at the end of a tile's K that are loaded by elements."""
        return 0

    @property
    def steps(self) -> int:
        return ceil_div(self.problem.depth - self.peeled_depth, self.tile.k)

    @property
    def stage_bytes(self) -> int:
        return sum(self._staged_bytes) + sum(self.spare_bytes)

    @cached_property
    def _loads(self) -> tuple[int, ...]:
        """By each thread, of a stage of A and of B."""
        sides = zip(self._staged_bytes, self.piece_bytes, strict=True)
        return tuple(ceil_div(size, piece * self.threads) for size, piece in sides)

    @cached_property
    def registers(self) -> int:
        """An estimate, a little above what the compiler needs."""
        rows, columns = self.warp_tile
        loop = _loop_of(self.method)
        sides = zip(self._loads, self.piece_bytes, strict=True)
        staged = sum(loads for loads, piece in sides if piece == 2)
        narrow_pieces = sum(16 for piece in self.piece_bytes if piece < TMA_ALIGNMENT)
        accumulators = loop.accumulator_sets * rows * columns // 32
        # Beside the largest warp tile, the compiler converts fragments where they are. Narrow loads
        # would then spill.
        is_in_place = rows == columns == 64 and not narrow_pieces
        copies = 2 if is_in_place else loop.fragment_copies
        fragments = copies * (rows + columns) // 4
        used = accumulators + fragments + staged + narrow_pieces + _ADDRESSING_REGISTERS
        return round_up(used, 8) - 1

    @cached_property
    def stages(self) -> int:
        """Fewer than the most where that lets an SM hold eight warps."""
        if 2 in self.piece_bytes or self.steps <= 1:
            return 2
        share = (self.device.shared_bytes + 1024) // max(1, min(2, 256 // self.threads)) - 1024
        return max(2, min(share // self.stage_bytes, _MOST_STAGES))

    @property
    def staging_bytes(self) -> int:
        columns, result = self.warp_tile[1], self.problem.result
        subtile_bytes = WARP_TILE_M * subtile_n(columns, result) * result.item_bytes
        return shifted_staging_bytes(columns, self.problem) or subtile_bytes

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * self.stage_bytes, self.threads // 32 * self.staging_bytes)

    @cached_property
    def resident(self) -> int:
        by_registers = 65536 // (self.threads * (self.registers + 1))
        return min(by_registers, self.device.blocks_that_fit(self.shared_bytes), 8)

    def demand(self, rates: Rates) -> Demand:
        (m, n, k), (rows, columns), problem = self.tile, self.warp_tile, self.problem
        loop, rate = _loop_of(self.method), rates.mma
        row_bytes, warps = k * problem.wider.item_bytes, self.threads // 32
        slices, steps = row_bytes // 32, self.steps
        tensor = slices * rows * columns / 128 * loop.products * rate.mma_cycles
        fetch_cycles = rate.fetch_cycles + loop.conversion_cycles(rate)
        fetches = slices * (rows + columns) / 16 * fetch_cycles
        load_cycles = {2: rate.register_load_cycles, 16: rate.load_cycles}
        sides = zip(self._loads, self.piece_bytes, strict=True)
        loads = sum(n * load_cycles.get(piece, rate.narrow_load_cycles) for n, piece in sides)
        warp_step = max(tensor, fetches + loads) + rate.overlap_loss * min(tensor, fetches + loads)
        if self.stages == 2 < steps and 2 not in self.piece_bytes:
            warp_step *= rate.two_stage_slowdown
        each_result = rate.store_cycles + rate.run_cycles / problem.result.longest_run(8)
        store = rows * columns / 32 * each_result * len(problem.destinations)
        store += rows * columns / 32 * rate.input_cycles * len(problem.inputs)
        waits = rates.gpu.load_latency / (self.stages - 1)
        lone_step = max(warp_step * rate.lone_slowdown, waits) + rate.step_latency
        if 2 in self.piece_bytes:
            loaded = zip(self._loads, self.piece_bytes, (problem.a, problem.b), strict=True)
            along_k = sum(n for n, piece, x in loaded if piece == 2 and x.is_row_major)
            lone_step += rate.register_load_latency + along_k * rate.k_major_load_latency
        prologue = loads * (self.stages - 1) + rate.setup_cycles
        shares = [
            {2: rate.register_l2_share, 16: 1}.get(x, rate.narrow_l2_share)
            for x in self.piece_bytes
        ]
        return Demand(
            start_us=rate.start_us,
            tiles=expected_tiles(problem, m, n),
            resident=self.resident,
            busy_cycles=(steps * warp_step + store + prologue) * warps / 4,
            latency_cycles=steps * lone_step
            + (store + prologue) * rate.lone_slowdown
            + rate.tile_latency,
            depth=problem.depth * self.widening * rate.l2_share,
            written=(WARP_TILE_M, subtile_n(columns, problem.result)),
            readings=(
                Reading(self.workspace.a, m, k * problem.a.item_bytes, shares[0]),
                Reading(self.workspace.b, n, k * problem.b.item_bytes, shares[1]),
            ),
        )


def _tile_component(plan: MmaPlan) -> Component:
    """For kernels/impls/mma_tile.cuh."""
    problem, a, b = plan.problem, plan.workspace.a, plan.workspace.b
    settings = store_settings(problem, plan.warp_tile[1], plan.staging_bytes, plan.device)
    settings |= {
        "RESIDENT_BLOCKS": plan.resident,
        "STAGES": plan.stages,
        "TILE_K": plan.tile.k * plan.widening,
        "STEP_DEPTH": plan.tile.k,
        "Factor": (b if b.item_bytes > a.item_bytes else a).dtype,
        "A_ROWS": plan.tile.m,
        "A_PIECE_BYTES": plan.piece_bytes[0],
        "B_PIECE_BYTES": plan.piece_bytes[1],
        "A_SPARE_BYTES": plan.spare_bytes[0],
        "B_SPARE_BYTES": plan.spare_bytes[1],
        "PEELED_DEPTH": plan.peeled_depth,
    }
    return Component({}, settings, {"main_loop": f'#include "{_loop_of(plan.method).header}"'})


class FixUpWithFallback(FixUp):
    """Redoes whole tiles by 3×TF32, as the consumers of wgmma do before their fix-up."""

    def whole_tiles(self, device: Device) -> WholeTiles:
        choice = Choice(NAME, TF32X3, Tile(*TILE_SIDES, 32))
        plan = MmaPlan(choice, self.problem, Workspace(self.problem.a, self.problem.b), device)
        sizes = plan.tile, plan.threads, plan.shared_bytes, plan.resident
        return WholeTiles("mainloop/mma_tf32_fallback.cuh", *sizes, _tile_component(plan))


def _with_fallback(step: Pass) -> Pass:
    """cp.async cannot read a complex operand's embedding, so that keeps plain multiply-adds."""
    if isinstance(step, FixUp) and step.problem.a.is_strided and step.problem.b.is_strided:
        return FixUpWithFallback(step.problem, step.mask)
    return step


def build(
    choice: Choice, problem: Problem, device: Device, kind: type[MmaPlan] = MmaPlan
) -> MmaPlan | None:
    if not choice.tile.is_among(_loop_of(choice.method).tile_sizes):
        return None
    workspace = choice.method.lay_out(problem, choice.alignment, False)
    if after := workspace.passes_after:
        workspace = replace(workspace, passes_after=tuple(map(_with_fallback, after)))
    plan = kind(choice, problem, workspace, device)
    # A group may start inside a run of parts.
    if problem.is_ragged_in_k and plan.widening > 1:
        return None
    fits = plan.registers <= _MOST_REGISTERS and plan.resident > 0
    return plan if fits and plan.schedule.total <= LARGEST_NARROW_INDEX else None


def _usual_tiles(problem: Problem, method: Method) -> Iterator[Tile]:
    loop = _loop_of(method)
    heights, widths, _ = loop.tile_sizes
    depth = CACHE_LINE // problem.wider.item_bytes
    heights, widths = useful_sizes(heights[:4], problem.m), useful_sizes(widths, problem.n)
    for m, n in itertools.product(heights, widths):
        if max(m, n) <= 4 * min(m, n):
            if problem.k > depth // 2 or not loop.takes_half_steps:
                yield Tile(m, n, depth)
            if loop.takes_half_steps and (problem.k <= depth // 2 or m * n >= 64 * 64):
                yield Tile(m, n, depth // 2)


def _choices(
    problem: Problem, method: Method, device: Device, tile: Tile | None
) -> Iterator[Choice]:
    # On Hopper, whatever is worth repacking goes to wgmma.
    is_aligned = min(problem.a.alignment, problem.b.alignment) >= TMA_ALIGNMENT
    may_repack = not (device.capabilities.has_wgmma or is_aligned) and method.lay_out is repacked
    for shape in [tile] if tile else _usual_tiles(problem, method):
        if device.capabilities.has_wgmma and not _loop_of(method).serves_hopper(shape):
            continue
        yield Choice(NAME, method, shape)
        if may_repack:
            yield Choice(NAME, method, shape, alignment=TMA_ALIGNMENT)


def launch(plan: MmaPlan, file: str = "impls/mma_gemm.cu") -> Launch:
    problem = plan.problem
    tiles = result_tiles(problem, plan.tile, plan.schedule)
    components = operands(plan.workspace.a, plan.workspace.b), tiles, epilogue(problem)
    own = plan.workspace.main_loop, _tile_component(plan)
    grid = Grid(plan.schedule.total, plan.threads, plan.shared_bytes)
    return make_launch(file, plan.name, plan.device, grid, *components, *own)


BACKEND = Backend(
    NAME,
    runs=lambda method, device: bool(method.mma),
    choices=_choices,
    build=build,
    demand=MmaPlan.demand,
    launch=launch,
    tile_sizes=lambda method: _loop_of(method).tile_sizes,
    invariant_depths=range(sys.maxsize),
    takes_groups=True,
    mirrors=True,
    reduces_rows=lambda plan: plan.warp_tile[1] % plan.problem.span == 0,
)
