"""Applies a reducing epilogue to f32 sums in the workspace, once split-K and the guard are done."""

from dataclasses import dataclass
from typing import Any

from jax_nuvec.gemm.arguments import result_tiles, store_settings
from jax_nuvec.gemm.epilogue_source import epilogue
from jax_nuvec.gemm.passes.reduce import Reduce
from jax_nuvec.gemm.tiling import WARP_TILE_M, Schedule, Tile, subtile_n
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Launch
from jax_nuvec.runtime.source import Component, Grid, make_launch

_WARPS = 4


@dataclass(frozen=True)
class ReduceRows(Reduce):
    def microseconds(self, rates: Any) -> float:
        written = sum(map(self.problem.bytes_of, self.problem.results))
        return super().microseconds(rates) + written / rates.reduce_bytes_per_us

    def launch(self, device: Device) -> Launch:
        problem = self.problem
        tile = Tile(_WARPS * WARP_TILE_M, problem.span, 1)
        schedule = Schedule.of_product(problem, tile.m, tile.n)
        staging = WARP_TILE_M * subtile_n(tile.n, problem.result) * problem.result.item_bytes
        settings = store_settings(problem, tile.n, staging, device)
        own = Component(self._members(self.in_parts.result), settings)
        grid = Grid(schedule.total, 32 * _WARPS, _WARPS * staging)
        components = own, result_tiles(problem, tile, schedule), epilogue(problem)
        return make_launch("passes/reduce_rows.cu", "nuvec_reduce_rows", device, grid, *components)
