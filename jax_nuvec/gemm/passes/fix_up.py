"""Recomputes the results that the guard has marked in the fix-up mask."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from jax_nuvec.gemm.arguments import operands, result_tiles
from jax_nuvec.gemm.epilogue_source import epilogue
from jax_nuvec.gemm.matrix import ceil_div
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import Schedule, Tile
from jax_nuvec.gemm.workspace import Pass
from jax_nuvec.runtime.arguments import Pointer, Struct
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Address, Launch
from jax_nuvec.runtime.source import Component, Grid, make_launch

# What one word of the mask covers, as in fix_up_mask.cuh.
_PATCH_ROWS, _PATCH_COLUMNS = 16, 64
TILE_SIDES = 128, _PATCH_COLUMNS
_FMA_TILE = Tile(*TILE_SIDES, 16)
_THREAD_SIDE = 8


def mask_bytes(problem: Problem) -> int:
    down, matrices = ceil_div(problem.m, _PATCH_ROWS), problem.matrices
    if problem.is_ragged_in_m:
        down, matrices = down + problem.batch[0], matrices // problem.batch[0]
    return 4 * down * ceil_div(problem.n, _PATCH_COLUMNS) * matrices


def mask_struct(mask: Address) -> Struct:
    return Struct("FixUpMask", {"words": Pointer("u32", mask)})


class WholeTiles(NamedTuple):
    """How a tile with many marked results is recomputed. The defaults are plain multiply-adds."""

    header: str = "mainloop/fma_tile.cuh"
    tile: Tile = _FMA_TILE
    threads: int = _FMA_TILE.m * _FMA_TILE.n // _THREAD_SIDE**2
    shared_bytes: int = 0
    resident: int = 2
    component: Component = Component({}, {"THREAD_SIDE": _THREAD_SIDE})


@dataclass(frozen=True)
class FixUp(Pass):
    problem: Problem
    mask: Address

    rewrites_results = True

    def whole_tiles(self, device: Device) -> WholeTiles:
        return WholeTiles()

    def microseconds(self, rates: Any) -> float:
        return rates.fix_up_us

    def launch(self, device: Device) -> Launch:
        problem, whole = self.problem, self.whole_tiles(device)
        schedule = Schedule.of_product(problem, *TILE_SIDES, group_rows=8)
        sources = {"whole_tile": f'#include "{whole.header}"'}
        own = Component({"mask": mask_struct(self.mask)}, {}, sources)
        tiles = result_tiles(problem, whole.tile, schedule)
        components = own, operands(problem.a, problem.b), tiles, epilogue(problem), whole.component
        # A second wave would only delay the usual, empty mask.
        blocks = device.multiprocessors * (1 if device.leaves_sms_free else whole.resident)
        grid = Grid(min(blocks, schedule.total), whole.threads, whole.shared_bytes)
        return make_launch("passes/fix_up.cu", "nuvec_fix_up", device, grid, *components)
