"""Ends a stream-K product: adds the parts of its last tiles, and applies the epilogue."""

from dataclasses import dataclass
from typing import Any

from jax_nuvec.gemm.arguments import DIRECT_THREADS, direct_tiles, result_tiles
from jax_nuvec.gemm.epilogue_source import epilogue
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.stream_k import Tail
from jax_nuvec.gemm.tiling import Tile
from jax_nuvec.gemm.workspace import Pass
from jax_nuvec.runtime.arguments import Members, Pointer, Struct
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Address, Launch
from jax_nuvec.runtime.source import Component, Grid, Settings, make_launch

_THREAD_TILE = Tile(1, 4, 1)
# On an H200, with what the main loop's kernel loses in writing the sums.
_START_US = 2.5


@dataclass(frozen=True)
class AddTail(Pass):
    problem: Problem
    tail: Tail
    partials: Address

    def microseconds(self, rates: Any) -> float:
        return _START_US + self.tail.workspace_bytes / rates.reduce_bytes_per_us

    @property
    def scheduler(self) -> Component:
        """Replaces the schedule of the kernel that multiplies."""
        tail = self.tail
        members: Members = {
            "tiles": result_tiles(self.problem, tail.tile, tail.schedule).members["schedule"],
            "whole": tail.whole_tiles,
            "tail": tail.tiles,
            "end": tail.whole_tiles + tail.parts * tail.tiles,
            "part_depth": tail.part_depth,
            "partials": Pointer("f32", self.partials),
        }
        schedule = Struct("StreamKSchedule", members, "scheduler/stream_k_scheduler.cuh")
        return Component({"schedule": schedule}, {"STREAM_K": True})

    def launch(self, device: Device) -> Launch:
        tail, swaps = self.tail, not self.problem.result.is_row_major
        problem = self.problem.swapped if swaps else self.problem
        members: Members = {
            "schedule": result_tiles(problem, tail.tile, tail.schedule).members["schedule"],
            "whole": tail.whole_tiles,
            "partials": Pointer("const f32", self.partials),
        }
        settings: Settings = {
            "SLOT_ROWS": tail.tile.n if swaps else tail.tile.m,
            "SLOT_COLUMNS": tail.tile.m if swaps else tail.tile.n,
            "SLOTS_PER_TILE": tail.cluster,
            "TAIL_PARTS": tail.parts,
            "SWAPS": swaps,
            "K_FASTEST": False,
        }
        _, threads = direct_tiles(problem, _THREAD_TILE, k_lanes=1)
        grid = Grid(tail.part_size // (DIRECT_THREADS * _THREAD_TILE.n), DIRECT_THREADS)
        components = threads, Component(members, settings), epilogue(problem)
        return make_launch("passes/add_tail.cu", "nuvec_add_tail", device, grid, *components)
