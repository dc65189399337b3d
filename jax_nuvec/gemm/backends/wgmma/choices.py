"""Which choices for wgmma_gemm.cu are worth estimating."""

import itertools
import math
from collections.abc import Iterator

from jax_nuvec.gemm.backends.wgmma.plan import (
    FINE_WIDTH,
    NAME,
    has_much_to_hide,
    loop_of,
    may_fit_widths,
)
from jax_nuvec.gemm.matrix import CACHE_LINE, TMA_ALIGNMENT, ceil_div, round_up
from jax_nuvec.gemm.methods.base import Method
from jax_nuvec.gemm.plan import Choice
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import WARPGROUP_ROWS, Tile, expected_tiles, useful_sizes
from jax_nuvec.runtime.device import Device

# Stream-K is tried from this depth, if full waves would be this much faster.
_STREAM_K_STEPS, _STREAM_K_GAIN = 16, 1.04
# With more waves than this, the last one matters too little to fit tiles to it.
_FITTED_WAVES = 4
# Where ping-pong was timed as faster on a plain product: its tiles, and the least M, N or K and the
# most K.
_PING_PONG_ROWS, _PING_PONG_WIDTHS, _PING_PONG_SIZES = 128, (96, 112, 128), (256, 1280)


def _width_to_fill(problem: Problem, down: int, tiles: int) -> int:
    """The least that cuts the result, `down` tiles high, into at most this many tiles."""
    return ceil_div(problem.n, tiles // down)


def _fitted_widths(problem: Problem, method: Method, height: int, sms: int) -> set[int]:
    """Widths that cut N evenly: into the fewest tiles, or into as many as fill their waves."""
    widest = loop_of(method).tile_sizes[1][-1]
    if not (may_fit_widths(problem, method) and problem.n > widest):
        return set()
    fewest, down = ceil_div(problem.n, widest), ceil_div(problem.m, height) * problem.matrices
    least = [ceil_div(problem.n, fewest)]
    if (waves := ceil_div(fewest * down, sms)) <= _FITTED_WAVES and height > WARPGROUP_ROWS:
        least.append(_width_to_fill(problem, down, waves * sms))
    widths = {round_up(n, step) for n in least for step in (FINE_WIDTH, 16)}
    return {n for n in widths if n > widest // 2}


def usual_tiles(problem: Problem, method: Method, device: Device) -> Iterator[Tile]:
    heights, widths, depths = loop_of(method).tile_sizes
    usual = {n for n in widths if n == 16 or n % 32 == 0}
    depth = max(CACHE_LINE // problem.wider.item_bytes, depths[0])
    for m in useful_sizes(heights, problem.m):
        fitted = _fitted_widths(problem, method, m, device.multiprocessors)
        for n in useful_sizes(sorted(usual | fitted), problem.n):
            # Narrow tiles take deeper steps, to spend less of their time on barriers.
            may_deepen = m == WARPGROUP_ROWS and problem.k >= 16 * depth and 2 * depth in depths
            if may_deepen and n <= 128:
                yield Tile(m, n, depth * 2)
            if not (may_deepen and n <= 64):
                yield Tile(m, n, depth)


def _ping_pong_tiles(problem: Problem, method: Method, sms: int) -> Iterator[Tile]:
    """Two for each SM, in place of one twice as wide whose stores nothing would hide."""
    depth = CACHE_LINE // problem.wider.item_bytes
    down, (least, deepest) = ceil_div(problem.m, _PING_PONG_ROWS), _PING_PONG_SIZES
    is_timed = least <= min(problem.m, problem.n, problem.k) and problem.k <= deepest
    is_one_real_matrix = problem.matrices == problem.parts == 1
    if is_timed and is_one_real_matrix and may_fit_widths(problem, method) and down <= 2 * sms:
        width = round_up(_width_to_fill(problem, down, 2 * sms), 16)
        for n in sorted({width, round_up(width, 32)}):
            if n in _PING_PONG_WIDTHS and down * ceil_div(problem.n, n) > sms:
                yield Tile(_PING_PONG_ROWS, n, depth)


def _has_a_costly_tail(problem: Problem, tile: Tile, waves: float) -> bool:
    """Split-K serves a product with fewer tiles, and a small tile has a short wave."""
    is_large = min(tile.m, tile.n) >= 128 and problem.k >= _STREAM_K_STEPS * tile.k
    return is_large and waves > 1 / 3 and math.ceil(waves) > _STREAM_K_GAIN * waves


def choices(
    problem: Problem, method: Method, device: Device, tile: Tile | None
) -> Iterator[Choice]:
    alignments = [TMA_ALIGNMENT]
    has_slow_rows = any(TMA_ALIGNMENT <= x.alignment < 64 for x in (problem.a, problem.b))
    if has_slow_rows and min(problem.m, problem.n) > 1024 and not method.is_guarded:
        alignments.append(64)
    for shape, alignment in itertools.product(
        [tile] if tile else usual_tiles(problem, method, device), alignments
    ):
        choice = Choice(NAME, method, shape, alignment=alignment)
        yield choice
        tiles = expected_tiles(problem, shape.m, shape.n)
        if _has_a_costly_tail(problem, shape, tiles / device.multiprocessors):
            yield choice._replace(stream_k=True)
            if problem.m > shape.m:
                yield choice._replace(stream_k=True, cluster=2)
        if tiles > device.multiprocessors:
            if shape.m == WARPGROUP_ROWS:
                yield choice._replace(resident=2)
            elif problem.m > shape.m and shape.n >= 128:
                yield choice._replace(cluster=2)
            if has_much_to_hide(problem) and shape.m > WARPGROUP_ROWS:
                yield choice._replace(ping_pong=True)
                if problem.m > shape.m:
                    yield choice._replace(ping_pong=True, cluster=2)
    if not (tile or has_much_to_hide(problem)):
        for shape in _ping_pong_tiles(problem, method, device.multiprocessors):
            yield Choice(NAME, method, shape, alignment=TMA_ALIGNMENT, ping_pong=True)
