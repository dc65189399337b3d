"""The tiles that the Hopper kernel can take, and how one is fitted to a device."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from jax_nuvec.planning.plan import HopperPlan, Method, Tile
from jax_nuvec.planning.problem import Problem, ceil_div
from jax_nuvec.planning.workspace import lay_out, workspace_limit
from jax_nuvec.runtime.device import Device

# The kernel counts in 32 bits, and a tile may start past the edge.
LARGEST_INDEX = 2**30 - 2**16

_FEWEST_STAGES, _MOST_STAGES = 3, 12
_CLUSTERS = (1, 1), (2, 1), (1, 2)
# Rows of a band of tiles: about as tall as the tiles in flight are wide.
_BAND_ROWS = 2048
# What a consumer needs besides accumulators, fragments and held results.
_ADDRESSING_REGISTERS = 40


def legal_sizes(method: Method) -> tuple[range, range, range]:
    """Of a tile's M, N and K. Shared memory and registers rule out some combinations."""
    if method.is_guarded:
        return range(64, 129, 64), range(64, 129, 64), range(32, 33)
    depths = range(32, 257, 32) if method is Method.NATIVE else range(32, 129, 32)
    return range(64, 193, 64), range(16, 257, 16), depths


def _usual_tiles(method: Method) -> Iterator[Tile]:
    heights, widths, _ = legal_sizes(method)
    depth = 64 if method is Method.NATIVE else 32
    for m, n in itertools.product(heights, widths):
        if n % 32 == 0 or n == 16:
            yield Tile(m, n, depth)


def _spare_registers(plan: HopperPlan) -> int:
    accumulators = plan.tile.n // 2 * {Method.F16X3: 3, Method.TF32X3: 2}.get(plan.method, 1)
    fragment_copies = (3 if plan.method is Method.TF32X3 else 2) if plan.a_in_registers else 0
    fragments = fragment_copies * plan.tile.k // 2
    return plan.registers[1] - accumulators - fragments - _ADDRESSING_REGISTERS


def _fit_results(plan: HopperPlan, device: Device) -> HopperPlan:
    """Finds room for a tile's results, so that the consumers need not wait while they are written."""
    if plan.method is Method.F16X3:
        # Its running sums rest in the staging buffers, so those hold a whole f32 tile.
        return replace(plan, staging_bytes=16 * plan.tile.n * 4)
    plan = replace(plan, staging_bytes=2 * plan.chunk_bytes)
    if plan.method.is_guarded or plan.schedule.total * math.prod(plan.cluster) <= plan.blocks:
        return plan
    chunks = plan.tile.n // plan.chunk_columns
    spare = _spare_registers(plan) - 8 * len(plan.problem.inputs)
    held = max(0, min(chunks, spare // (plan.chunk_bytes // 128)))
    interval = 2 if plan.steps >= 2 * held else 1
    return replace(plan, held_chunks=held, store_interval=interval)


def fit(plan: HopperPlan, device: Device) -> HopperPlan | None:
    """Fills in the grid, the stages and the room for results; None if the plan cannot run."""
    cluster, tiles = math.prod(plan.cluster), plan.schedule.total
    if tiles * cluster > LARGEST_INDEX or _spare_registers(plan) < -8:
        return None
    # Equal shares finish no later than a full grid, and draw less power.
    waves = ceil_div(tiles, device.multiprocessors // cluster)
    plan = _fit_results(replace(plan, blocks=ceil_div(tiles, waves) * cluster), device)
    for stages in range(_MOST_STAGES, _FEWEST_STAGES - 1, -1):
        if replace(plan, stages=stages).shared_bytes <= device.shared_bytes:
            return replace(plan, stages=stages)
    return None


def hopper_plans(
    problem: Problem, method: Method, device: Device, tile: Tile | None
) -> Iterator[HopperPlan]:
    workspace = lay_out(problem, method)
    too_large = max(problem.m, problem.n, problem.k) > LARGEST_INDEX
    illegal = tile and not all(map(range.__contains__, legal_sizes(method), tile))
    if too_large or illegal or workspace.size > workspace_limit(problem):
        return
    for shape, cluster in itertools.product([tile] if tile else _usual_tiles(method), _CLUSTERS):
        if shape.m * (cluster[0] - 1) >= problem.m or shape.n * (cluster[1] - 1) >= problem.n:
            continue
        band = _BAND_ROWS // (shape.m * cluster[0])
        if plan := fit(HopperPlan(problem, method, workspace, shape, cluster, band), device):
            yield plan
