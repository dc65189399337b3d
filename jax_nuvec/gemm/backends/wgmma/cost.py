"""What a plan for wgmma_gemm.cu asks of the GPU."""

from typing import Any

from jax_nuvec.gemm.backends.wgmma.plan import WgmmaPlan
from jax_nuvec.gemm.demand import Demand, Reading
from jax_nuvec.gemm.matrix import CACHE_LINE, ceil_div
from jax_nuvec.gemm.tiling import WARP_TILE_M, WARPGROUP_ROWS, expected_tiles
from jax_nuvec.runtime.rates import Rates

# For each column of an FP8 copy, on an H100.
_QUANTIZING_CYCLES = 9
# For each column of a tile that is stored eight columns at a time.
_FINE_SUBTILE_CYCLES = 3
# What L2 takes from each SM, when all of them store their last tile.
_DRAIN_BYTES_PER_CYCLE = 26
# The SMs start to drift apart after this many steps, and this share of them stays in step.
_LOCKSTEP_STEPS, _LEAST_IN_STEP = 128, 0.5
# Long ragged FP8 products run at the power limit, and sharing B saves more than the rows that a
# cluster wastes at each group's end.
_RAGGED_FP8_MULTICAST_SHARE = 0.975


def _fill_cycles(plan: WgmmaPlan, rate: Any) -> float:
    """For TMA to load a step."""
    total = 0.0
    is_one_wave = plan.schedule.total * plan.choice.cluster <= plan.device.multiprocessors
    operands, counts = (plan.workspace.a, plan.workspace.b), plan.schedule[:2]
    sides = operands, (plan.a_rows, plan.width), plan.missing_rows, plan.trims, counts
    for given, operand, staged, missing, trims, tiles in zip(
        (plan.problem.a, plan.problem.b), *sides, strict=True
    ):
        is_narrow = not operand.is_row_major and staged * operand.item_bytes % CACHE_LINE > 0
        rows = staged * (1 + rate.narrow_panel_slowdown) if is_narrow else staged
        if operand.alignment < 64:
            rows += staged * rate.straddling_slowdown
        if not trims:
            rows += rate.zero_fill_slowdown * missing / (1 if is_one_wave else tiles)
        total += rows * given.value_bytes
    return total * plan.tile.k / rate.fill_bytes_per_cycle


def _step_cycles(plan: WgmmaPlan, rates: Rates) -> tuple[float, float]:
    """How long a step keeps the SM busy, and how long it takes one warpgroup."""
    (m, _, k), n, rate = plan.tile, plan.width, rates.wgmma
    row_bytes, own = k * plan.problem.wider.item_bytes, plan.loop.cost(rate)
    shared_reads = n / 4 + (0 if plan.a_in_registers else 16 * n // plan.wgmma_n)
    warpgroup = row_bytes // 32 * own.products * max(n / 2, shared_reads) + own.cycles
    warpgroup += n * plan.loop.promotion_cycles(plan.problem, plan.wgmma_n)
    tensor, fill = warpgroup * m / WARPGROUP_ROWS, _fill_cycles(plan, rate)
    # The stages are written through the port that the tensor cores read them through.
    port = row_bytes / 32 * shared_reads * m / WARPGROUP_ROWS
    port = rate.port_share * (port + (plan.a_rows + n) * row_bytes / CACHE_LINE)
    busy = max(tensor, fill, port) + rate.overlap_loss * min(tensor, fill) + rate.step_cycles
    stalls = rate.step_latency + (rate.register_latency if plan.a_in_registers else 0) + own.latency
    return busy, max(warpgroup + stalls, rates.gpu.load_latency / plan.stages)


def _store_cycles(plan: WgmmaPlan, rate: Any) -> float:
    result = plan.problem.result
    cycles = rate.store_cycles * result.item_bytes
    if plan.shifted_staging_bytes:
        cycles += rate.shifted_store_cycles * (1 + 2 / result.longest_run(2))
        cycles += rate.shifted_edge_cycles / plan.tile.n
    elif not plan.stores_by_tma:
        cycles += rate.lane_store_cycles * (1 + 2 / result.longest_run(2))
    slowdowns = (
        0 if x.is_row_major else rate.transposed_slowdown for x in plan.problem.destinations
    )
    cycles *= sum(1 + x for x in slowdowns)
    for place, matrix in enumerate(plan.problem.inputs):
        if place in plan.staged_inputs:
            cycles += rate.staged_input_cycles
        else:
            cycles += rate.whole_input_cycles if matrix.is_whole else rate.input_cycles
    cycles += rate.input_cycles * len(plan.problem.reductions)
    copies = [x for array in plan.problem.quantized for x in array.copies]
    cycles += sum(_QUANTIZING_CYCLES if x.scales else rate.input_cycles for x in copies)
    if plan.problem.has_heavy_epilogue:
        cycles += rate.heavy_cycles
    if plan.method.is_guarded:
        cycles += rate.guard_cycles
    if plan.has_fine_width:
        cycles += _FINE_SUBTILE_CYCLES * len(plan.problem.destinations)
    return cycles * plan.tile.n


def _tile_cycles(plan: WgmmaPlan, rates: Rates) -> tuple[float, float, float]:
    """How long a tile keeps the SM busy, how long it takes, and what the last one adds."""
    rate = rates.wgmma
    (step, step_latency), store = _step_cycles(plan, rates), _store_cycles(plan, rate)
    main_loop, all_stores = plan.steps * step, store * plan.tile.m / 128
    if plan.choice.ping_pong:
        busy = main_loop + all_stores * rate.hidden_store_share
        return busy, busy, all_stores
    busy = main_loop + all_stores * rate.store_share
    return busy, max(busy, plan.steps * step_latency + store) + rate.tile_latency, 0


def _lockstep_waves(plan: WgmmaPlan) -> int:
    """Fitted widths and halved waves were timed in step over two waves. The others' rates were
    fitted with one.
    """
    is_fitted = plan.tile.n % 32 and plan.tile.n > 128
    return 2 if is_fitted or plan.halves_a_wave else 1


def _early_store_cycles(plan: WgmmaPlan, tiles: int) -> float:
    """A single wave ends with every SM waiting for L2 to take its results, which the fitted rates
    include. Ping-pong over two waves has sent half of them by then.
    """
    sms, (m, n, _) = plan.device.multiprocessors, plan.tile
    if not (plan.halves_a_wave and plan.stores_by_tma and sms < tiles <= 2 * sms):
        return 0
    return (tiles - sms) / sms * m * n * plan.problem.result.item_bytes / _DRAIN_BYTES_PER_CYCLE


def demand(plan: WgmmaPlan, rates: Rates) -> Demand:
    (m, n, k), choice, rate = plan.tile, plan.choice, rates.wgmma
    busy, latency, last_store = _tile_cycles(plan, rates)
    a_bytes, b_bytes = (k * x.item_bytes for x in (plan.problem.a, plan.problem.b))
    tiles = expected_tiles(plan.problem, m * choice.cluster, n) * choice.cluster
    a_share, b_share = 1.0, rate.neighbour_share
    if choice.cluster > 1:
        b_share = rate.multicast_share
        if plan.problem.is_ragged_in_m and plan.loop.widest_promotion:
            busy, latency = (_RAGGED_FP8_MULTICAST_SHARE * x for x in (busy, latency))
    elif (waves := ceil_div(tiles, plan.device.multiprocessors)) <= _lockstep_waves(plan):
        in_step = max(_LEAST_IN_STEP, _LOCKSTEP_STEPS / max(waves * plan.steps, _LOCKSTEP_STEPS))
        a_share, b_share = (x + in_step * (rate.lockstep_share - x) for x in (a_share, b_share))
    a_share = a_share if plan.schedule.across > 1 else 1
    b_share = b_share if plan.schedule.down > 1 or choice.cluster > 1 else 1
    start_us = rate.start_us + (rate.cluster_us if choice.cluster > 1 else 0)
    return Demand(
        start_us=start_us
        + (last_store - _early_store_cycles(plan, tiles)) / rates.gpu.cycles_per_us,
        tiles=tiles,
        resident=choice.resident,
        busy_cycles=busy,
        latency_cycles=latency,
        depth=plan.problem.pairs * plan.problem.depth * plan.widening * rate.l2_share,
        written=(WARP_TILE_M, n if plan.shifted_staging_bytes else plan.subtile_n),
        readings=(
            Reading(plan.workspace.a, m, a_bytes, a_share, by_panels=True),
            Reading(
                plan.workspace.b, n, b_bytes, b_share * len(plan.problem.weights), by_panels=True
            ),
        ),
        last_wave=plan.add_tail.tail.share if plan.add_tail else 1,
    )
