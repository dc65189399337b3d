"""What follows from a choice for wgmma_gemm.cu: its registers, stages and schedule."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from jax_nuvec.gemm.epilogue_source import leading_reductions
from jax_nuvec.gemm.matrix import CACHE_LINE, SCALE_BLOCK, TMA_ALIGNMENT, ceil_div, round_up
from jax_nuvec.gemm.methods.base import Method, WgmmaLoop
from jax_nuvec.gemm.packing import CODE_BITS
from jax_nuvec.gemm.passes.add_tail import AddTail
from jax_nuvec.gemm.plan import Choice, KernelPlan
from jax_nuvec.gemm.problem import MAX_BATCH_AXES, Problem
from jax_nuvec.gemm.stream_k import cut_tail, may_stream
from jax_nuvec.gemm.tiling import (
    LARGEST_NARROW_INDEX,
    WARP_TILE_M,
    WARPGROUP_ROWS,
    Schedule,
    shifted_staging_bytes,
    subtile_n,
    tensor_core_schedule,
)
from jax_nuvec.gemm.triangle import TriangularSchedule
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Address

NAME = "wgmma"
# wgmma's own unit of width, which only some plans can use. The others take multiples of 16.
FINE_WIDTH = 8

_FEWEST_STAGES, _MOST_STAGES = 3, 16
# The fallback double-buffers two parts of each operand in the stages' memory.
_FALLBACK_STAGES = 4
_BARRIER_BYTES = 3 * 8
# A tall rasterisation group is this many tiles' widths tall, so that a wave is about square.
_RASTER_GROUP_WIDTHS = 8
# L2 serves this many neighbouring blocks fastest when their tiles make up a square.
_NEIGHBOURS = 6
# What a consumer needs besides accumulators, fragments and held results.
_ADDRESSING_REGISTERS = 32
# What an epilogue's own steps take, and the least that setmaxnreg leaves a thread.
_STEP_REGISTERS, _FEWEST_REGISTERS = 16, 24
_PING_PONG_WARPS = 8
# The narrowest subtiles are staged faster than TMA takes them, and need more than two buffers.
_FINE_STAGING_BYTES = 2048
# As in running_sums.cuh.
_STEPS_PER_CARRY = 16


def loop_of(method: Method) -> WgmmaLoop:
    assert method.wgmma
    return method.wgmma


def may_fit_widths(problem: Problem, method: Method) -> bool:
    """As for stream-K: one plain product, on a loop that adds nothing to it."""
    is_plain = not (problem.is_compound or problem.groups or problem.symmetry or problem.reductions)
    return is_plain and loop_of(method).serves_stream_k


def has_much_to_hide(problem: Problem) -> bool:
    """Held subtiles hide a plain store, and leave the registers to a larger tile."""
    reads_a_matrix = any(x.is_whole for x in problem.inputs)
    has_several = len(problem.outputs) > 1 or bool(problem.reductions)
    return problem.has_heavy_epilogue or reads_a_matrix or has_several


def _is_fine(width: int) -> bool:
    return width % (2 * FINE_WIDTH) == FINE_WIDTH


def _quantizing_bytes(problem: Problem) -> int:
    """Of a warp's staging, if a block's columns pass through it."""
    is_staged = any(x.transposed or x.copies[0].scales for x in problem.quantized)
    return is_staged * WARP_TILE_M * SCALE_BLOCK * problem.result.item_bytes


@dataclass(frozen=True)
class WgmmaPlan(KernelPlan):
    @property
    def loop(self) -> WgmmaLoop:
        return loop_of(self.method)

    @property
    def _needs_tall_raster_groups(self) -> bool:
        """Whether each rasterisation group fetches B from memory again, as ragged groups do.

        Tiles of one warpgroup never need them: they wait for L2 more than for memory.
        """
        problem = self.problem
        if self.tile.m * self.choice.cluster == WARPGROUP_ROWS:
            return False
        tiles = ceil_div(problem.m, self.tile.m) * ceil_div(problem.n, self.tile.n)
        b_bytes = len(problem.weights) * problem.n * problem.depth * problem.b.item_bytes
        has_many_waves = tiles > 2 * self.device.multiprocessors
        return bool(problem.groups) or (
            has_many_waves and b_bytes > self.device.rates.gpu.l2_bytes / 4
        )

    @cached_property
    def schedule(self) -> Schedule | TriangularSchedule:
        rows = self.tile.m * self.choice.cluster
        if self._needs_tall_raster_groups:
            height = _RASTER_GROUP_WIDTHS * self.width // rows
        else:
            square = math.sqrt(_NEIGHBOURS / self.choice.cluster * self.width / rows)
            # A second, shorter group would read all of B again for few rows.
            down = ceil_div(self.problem.m, rows)
            height = down if down <= 1.5 * square else 2 ** round(math.log2(max(1, square)))
            across = ceil_div(self.problem.n, self.tile.n) * self.problem.matrices
            # Blocks in a last group of one row share no B, and a single wave waits for them.
            if down * across * self.choice.cluster <= self.device.multiprocessors:
                while down > 1 and down % height == 1:
                    height += 1
        return tensor_core_schedule(self.problem, rows, self.tile.n, max(1, height))

    @property
    def add_tail(self) -> AddTail | None:
        return next((x for x in self.workspace.passes_after if isinstance(x, AddTail)), None)

    @property
    def width(self) -> int:
        """Of the accumulators: the tile's, or twice that with a gate."""
        return self.tile.n * len(self.problem.weights)

    @property
    def has_fine_width(self) -> bool:
        return _is_fine(self.tile.n)

    @property
    def wgmma_n(self) -> int:
        """Promoted sums take two wgmmas if they are too wide, or if each weight has its scales."""
        widest = self.loop.widest_promotion
        return (
            self.width // 2 if widest and (self.width > widest or self.problem.gate) else self.width
        )

    @cached_property
    def staged_scales(self) -> list[int]:
        return self.loop.staged_scales(self.problem, self.tile, self.wgmma_n)

    @property
    def scale_bytes(self) -> int:
        """For each stage."""
        return round_up(4 * sum(self.staged_scales), 16)

    @property
    def consumer_warps(self) -> int:
        return _PING_PONG_WARPS if self.choice.ping_pong else self.tile.m // WARP_TILE_M

    @property
    def warp_tiles(self) -> int:
        """How many of a tile's a consumer warp takes."""
        return self.tile.m // WARPGROUP_ROWS if self.choice.ping_pong else 1

    @property
    def halves_a_wave(self) -> bool:
        """Whether it takes ping-pong only to spread the stores of a plain product."""
        return self.choice.ping_pong and not has_much_to_hide(self.problem)

    @property
    def _is_crowded(self) -> bool:
        """Whether a consumer's registers must hold two inputs, and two warp tiles or blocks too."""
        holds_more = self.choice.ping_pong or len(self.problem.quantized) > 1
        return holds_more and sum(x.is_whole for x in self.problem.inputs) > 1

    @property
    def threads(self) -> int:
        return self.consumer_warps * 32 + 128

    @property
    def registers(self) -> tuple[int, int]:
        """For each thread of the producer warpgroup, and of the consumers."""
        is_lean = self._is_crowded and not self.problem.gathers
        producer = _FEWEST_REGISTERS if is_lean else self.loop.producer_registers
        if self.choice.resident == 2:
            return producer, 256 - producer
        by_warps = {4: (255, 255), 8: (producer, (504 - producer) // 2), 12: (32, 160)}
        return by_warps[self.consumer_warps]

    @property
    def a_in_registers(self) -> bool:
        return self.loop.reads_a_into_registers(self.workspace.a)

    @property
    def _promoted_registers(self) -> int:
        """They are free again in the epilogue."""
        return self.wgmma_n // 2 if self.loop.widest_promotion else 0

    @property
    def spare_registers(self) -> int:
        fragments = self.loop.fragment_registers(self.tile) if self.a_in_registers else 0
        accumulators = self.loop.accumulator_sets * self.warp_tiles * self.width // 2
        accumulators += self._promoted_registers
        return self.registers[1] - accumulators - fragments - _ADDRESSING_REGISTERS

    @property
    def a_rows(self) -> int:
        """Rows of A that a stage holds. A guard reads every accumulator, so it needs them all."""
        can_shrink = self.workspace.a.is_row_major and not self.method.is_guarded
        if can_shrink and self.tile.m == WARPGROUP_ROWS:
            return min(round_up(self.problem.m, 16), WARPGROUP_ROWS)
        return self.tile.m

    @property
    def missing_rows(self) -> tuple[int, int]:
        """Of the last tile's A and B."""
        rows = self.a_rows * self.choice.cluster
        return min(-self.problem.m % rows, self.a_rows), -self.problem.n % self.tile.n

    @property
    def trims(self) -> tuple[bool, bool]:
        """Whether those rows stay unloaded. A guard would flag the stale values in their place."""
        of_a, of_b = (rows >= 8 and not self.method.is_guarded for rows in self.missing_rows)
        a, b = self.problem.a, self.problem.b
        return of_a and not (self.problem.is_ragged_in_m or a.packed), of_b and not b.packed

    @property
    def steps(self) -> int:
        of_pair = round_up(ceil_div(self.problem.depth, self.tile.k), self.loop.step_group)
        return self.problem.pairs * of_pair

    @property
    def values_per_element(self) -> int:
        """Of A, whose codes are staged as elements of its dtype if it is packed."""
        a = self.problem.a
        return 8 * a.item_bytes // CODE_BITS[a.packed.packing.codes] if a.packed else 1

    @property
    def stage_bytes(self) -> int:
        of_b = self.width * self.loop.staged_copies_of_b * self.problem.b.item_bytes
        of_a = self.a_rows * self.problem.a.item_bytes * self.tile.k // self.values_per_element
        return of_a + of_b * self.tile.k

    @cached_property
    def subtile_n(self) -> int:
        width = subtile_n(self.tile.n, self.problem.result)
        return min(width, 32) if self._is_crowded and not self.shifted_staging_bytes else width

    @property
    def subtile_bytes(self) -> int:
        return WARP_TILE_M * self.subtile_n * self.problem.result.item_bytes

    def _stages_beside(self, staging_bytes: int) -> int:
        share = (self.device.shared_bytes + 1024) // self.choice.resident - 1024
        room = share - self._bytes_after_stages(staging_bytes)
        return room // (self.stage_bytes + self.scale_bytes + _BARRIER_BYTES)

    def _bytes_after_stages(self, staging_bytes: int) -> int:
        """At least a whole panel of A, since wgmma reads 64 rows of the last stage regardless."""
        return max(self.consumer_warps * staging_bytes, WARPGROUP_ROWS * CACHE_LINE)

    @cached_property
    def staged_inputs(self) -> dict[int, int]:
        """The bytes of a warp's buffer for each input that staged_input.cuh reads, by its place."""
        problem = self.problem
        is_plain = problem.result.is_row_major and problem.parts == 1 and not problem.symmetry
        # A leading reduction reads a whole span, and only a subtile is staged.
        is_plain &= not leading_reductions(problem)
        if not (is_plain and self.stores_by_tma) or self.method.is_guarded:
            return {}
        sizes = {
            i: WARP_TILE_M * self.subtile_n * x.item_bytes
            for i, x in enumerate(problem.inputs)
            if (x.row_stride and x.column_stride == 1 and x.item_bytes <= problem.result.item_bytes)
            and x.longest_run(16) * x.item_bytes == TMA_ALIGNMENT
        }
        total = sum(sizes.values())
        # A lane holds its share of each buffer in registers.
        has_room = total // CACHE_LINE <= self.spare_registers + self._promoted_registers
        least = max(self.subtile_bytes, _quantizing_bytes(problem))
        # A loop that promotes loses more on a narrower tile than on fewer stages.
        fewest = _FEWEST_STAGES if self.loop.widest_promotion else 4
        has_room &= self._stages_beside(least + total) >= fewest
        return sizes if has_room else {}

    @cached_property
    def input_staging_bytes(self) -> int:
        """Rounded, so that each warp's buffers start where the swizzle does."""
        return round_up(sum(self.staged_inputs.values()), self.subtile_bytes)

    @cached_property
    def shifted_staging_bytes(self) -> int:
        return shifted_staging_bytes(self.tile.n, self.problem)

    @property
    def _carries_sums(self) -> bool:
        """A short K needs no running sums, which leaves their room to a stage."""
        is_known = not (self.problem.is_ragged_in_k or self.loop.has_tf32_fallback)
        return self.loop.keeps_running_sums and not (is_known and self.steps <= _STEPS_PER_CARRY)

    @cached_property
    def staging_bytes(self) -> int:
        """For each consumer warp: two epilogue subtiles, unless a fourth stage needs the room.

        With inputs in its registers too, a warp should stage all its outputs at once.
        """
        if self._carries_sums:
            return WARP_TILE_M * self.tile.n * 4
        if self.shifted_staging_bytes:
            return self.shifted_staging_bytes
        most = max(2, len(self.problem.outputs)) if self.problem.inputs else 2
        if self.has_fine_width:
            most = max(most, _FINE_STAGING_BYTES // self.subtile_bytes)
        for size in most * self.subtile_bytes, 2 * self.subtile_bytes:
            if self._stages_beside(size + self.input_staging_bytes) >= 4:
                return max(size, _quantizing_bytes(self.problem))
        return max(self.subtile_bytes, _quantizing_bytes(self.problem))

    @cached_property
    def stages(self) -> int:
        return min(self._stages_beside(self.staging_bytes + self.input_staging_bytes), _MOST_STAGES)

    @property
    def shared_bytes(self) -> int:
        stages = self.stages * (self.stage_bytes + self.scale_bytes + _BARRIER_BYTES)
        return stages + self._bytes_after_stages(self.staging_bytes + self.input_staging_bytes)

    @cached_property
    def stores_by_tma(self) -> bool:
        result = self.problem.result
        return result.longest_run(16) * result.item_bytes == TMA_ALIGNMENT

    @property
    def skips_idle_warpgroups(self) -> bool:
        """Those past the end of a ragged group."""
        may_skip = not (self.loop.needs_every_warpgroup or self.choice.ping_pong)
        # A transposed copy is staged behind a barrier that every warpgroup must reach.
        has_barrier = any(x.transposed for x in self.problem.quantized)
        return self.problem.is_ragged_in_m and may_skip and not has_barrier

    @property
    def evicts_operands_first(self) -> tuple[bool, bool]:
        """Whether A, and B, should leave L2 first, since no later tile reads them."""
        problem, schedule = self.problem, self.schedule
        if problem.groups or self.choice.cluster > 1 or problem.symmetry:
            return False, False
        # Keeping the partial sums in L2 matters more than an operand that is shared.
        if problem.depth < problem.k:
            return True, True
        a, b = (x.own_batch(problem.batch) == problem.batch for x in (problem.a, problem.b))
        return a and schedule.across == 1, b and schedule.down == 1


def _takes_a_gate(plan: WgmmaPlan) -> bool:
    """Two staged weights must look like one to wgmma, and neither is copied."""
    b = plan.problem.b
    is_one_panel = plan.tile.k * b.item_bytes in (CACHE_LINE // 2, CACHE_LINE)
    is_in_place = b.item_bytes <= 2 and plan.workspace.b == b
    return is_in_place and plan.width <= 256 and (is_one_panel or not b.is_row_major)


def _loads_in_place(plan: WgmmaPlan) -> bool:
    """Gathered rows and a second pair are never copied first, and go straight to wgmma."""
    problem, (m, _, k) = plan.problem, plan.tile
    is_native = problem.wider.item_bytes == 2 and not plan.workspace.passes_before
    if not problem.gathers:
        return is_native
    is_by_rows = problem.a.is_row_major == problem.is_ragged_in_m and len(
        problem.batch
    ) == 1 + bool(problem.part_depth)
    # gather.cuh needs whole pieces, and as many lanes as a warp has rows.
    fits = problem.a.longest_run(8) == 8 and m in (64, 128) and k in (64, 128)
    return is_native and is_by_rows and fits


def _serves_ping_pong(plan: WgmmaPlan) -> bool:
    # Its first subtile of each input and output meets all the accumulators in the registers.
    inputs = sum(x.is_whole for x in plan.problem.inputs)
    subtiles = (inputs + len(plan.problem.outputs)) * plan.subtile_bytes // CACHE_LINE
    has_room = not inputs or plan.spare_registers >= subtiles + _STEP_REGISTERS
    has_room &= not plan.problem.reductions or plan.spare_registers >= 2 * _STEP_REGISTERS
    is_plain = plan.loop.serves_ping_pong and not plan.a_in_registers
    return is_plain and has_room and plan.choice.resident == 1


def _serves_a_fine_width(plan: WgmmaPlan) -> bool:
    """B must be K-major and the result transposed, or TMA's boxes would be 16 bytes wide."""
    choice, problem, b = plan.choice, plan.problem, plan.workspace.b
    is_by_rows = b.is_row_major and not problem.result.is_row_major and plan.stores_by_tma
    # Each stage must start where the swizzle does.
    is_by_panels = choice.tile.k * b.item_bytes % CACHE_LINE == 0
    is_alone = choice.cluster == 1 and not (choice.stream_k or choice.ping_pong)
    is_plain = choice.kernel == NAME and may_fit_widths(problem, choice.method)
    return is_by_rows and is_by_panels and is_alone and is_plain and problem.parts == 1


def _with_stream_k(plan: WgmmaPlan) -> WgmmaPlan | None:
    choice, problem, schedule = plan.choice, plan.problem, plan.schedule
    is_served = plan.loop.serves_stream_k and choice.resident == 1 and not choice.ping_pong
    if not (is_served and may_stream(problem) and isinstance(schedule, Schedule)):
        return None
    tail = cut_tail(problem, schedule, choice.tile, choice.cluster, plan.device.multiprocessors)
    if tail is None:
        return None
    partials = Address(problem.workspace_buffer, round_up(plan.workspace.size, CACHE_LINE))
    after, size = (AddTail(problem, tail, partials),), partials.offset + tail.workspace_bytes
    return replace(plan, workspace=replace(plan.workspace, size=size, passes_after=after))


def build(
    choice: Choice, problem: Problem, device: Device, kind: type[WgmmaPlan] = WgmmaPlan
) -> WgmmaPlan | None:
    loop = loop_of(choice.method)
    variants = ((1, 1), (2, 1), (1, 2)) if choice.tile.m == WARPGROUP_ROWS else ((1, 1), (2, 1))
    is_variant = (choice.cluster, choice.resident) in variants
    usual = choice.tile._replace(n=choice.tile.n + _is_fine(choice.tile.n) * FINE_WIDTH)
    if not (is_variant and usual.is_among(loop.tile_sizes)):
        return None
    # The hardware spreads blocks over every SM before it puts two on one.
    if (device.leaves_sms_free and choice.resident > 1) or choice.cluster > device.multiprocessors:
        return None
    if problem.is_mixed and problem.b.dtype != loop.type_of_b:
        return None
    if choice.method.decodes and not problem.a.packed:
        return None
    has_whole_blocks = choice.tile.m == SCALE_BLOCK and choice.tile.n % SCALE_BLOCK == 0
    if problem.quantized and (choice.ping_pong or not has_whole_blocks):
        return None
    # Row sums beside two quantised results leave no registers for a wider tile.
    if problem.reductions and len(problem.quantized) > 1 and choice.tile.n > SCALE_BLOCK:
        return None
    is_too_large = max(problem.m, problem.n, problem.k) > LARGEST_NARROW_INDEX
    if is_too_large or len(problem.batch) > MAX_BATCH_AXES:
        return None
    alignment = max(choice.alignment, TMA_ALIGNMENT)
    is_readable = all(x.is_row_major and x.alignment >= alignment for x in (problem.a, problem.b))
    if loop.reads_only_k_major and not is_readable:
        return None
    workspace = choice.method.lay_out(problem, alignment, loop.needs_k_major_b)
    is_k_major = workspace.a.is_row_major or workspace.b.is_row_major
    if problem.is_ragged_in_k and is_k_major and not loop.reads_only_k_major:
        return None
    plan = kind(choice, problem, workspace, device)
    if (problem.gathers or problem.second) and not _loads_in_place(plan):
        return None
    if choice.ping_pong and not _serves_ping_pong(plan):
        return None
    if plan.has_fine_width and not _serves_a_fine_width(plan):
        return None
    # ptxas wants each wgmma to fit in the registers that a thread is launched with.
    launched_with = 65536 // (plan.threads * choice.resident)
    if plan.width // 2 + 32 > launched_with or (problem.gate and not _takes_a_gate(plan)):
        return None
    fewest_stages = _FALLBACK_STAGES if loop.has_tf32_fallback else _FEWEST_STAGES
    fits = plan.stages >= fewest_stages and plan.spare_registers >= 0
    if not (fits and plan.schedule.total <= LARGEST_NARROW_INDEX):
        return None
    return _with_stream_k(plan) if choice.stream_k else plan
