"""Ends a split-K product: adds its partial sums in a fixed order, and applies the epilogue."""

import math
from dataclasses import dataclass, replace
from typing import Any

from jax_nuvec.gemm.arguments import DIRECT_THREADS, direct_tiles, matrix_struct
from jax_nuvec.gemm.epilogue_source import epilogue
from jax_nuvec.gemm.matrix import Matrix, ceil_div, power_of_two_from
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import Tile
from jax_nuvec.gemm.workspace import Pass, partials_run, transposes_partials
from jax_nuvec.runtime.arguments import Members
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Launch
from jax_nuvec.runtime.source import Component, Settings, make_launch

_PARTS_PER_PASS = 8


@dataclass(frozen=True)
class Reduce(Pass):
    problem: Problem
    in_parts: Problem
    """The same, as `split_along_k` gives it."""

    @property
    def _parts(self) -> int:
        return self.in_parts.matrices // self.problem.matrices

    def _members(self, partials: Matrix) -> Members:
        return {
            "first_part": matrix_struct(partials, "const f32"),
            "part_stride": partials.batch_strides[-1],
            "parts": self._parts,
        }

    def microseconds(self, rates: Any) -> float:
        reading = self.in_parts.bytes_of(self.in_parts.result) / rates.reduce_bytes_per_us
        return rates.reduce_us + reading + rates.reduce_doubling_us * math.log2(self._parts)

    def launch(self, device: Device) -> Launch:
        """Each thread loads its parts in one pass, so the kernel takes one load's latency."""
        problem, partials = replace(self.problem, groups=None), self.in_parts.result
        if transposes_partials(problem.result):
            problem, partials = problem.swapped, partials.transposed
        tile = Tile(1, partials_run(problem.n), _PARTS_PER_PASS)
        k_lanes = power_of_two_from(ceil_div(self._parts, tile.k), 1, DIRECT_THREADS)
        settings: Settings = {"RESIDENT_BLOCKS": 2, "K_FASTEST": False, "K_RUNS": tile.k}
        own = Component(self._members(partials), settings)
        grid, tiles = direct_tiles(problem, tile, k_lanes)
        file, name = "passes/add_partials.cu", "nuvec_add_partials"
        return make_launch(file, name, device, grid, own, tiles, epilogue(problem))
