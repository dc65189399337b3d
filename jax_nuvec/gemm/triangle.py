"""The tiles that cover a symmetric result's lower triangle, and their order."""

import math
from typing import NamedTuple

from jax_nuvec.gemm.matrix import ceil_div, round_up
from jax_nuvec.gemm.problem import Problem


class TriangularSchedule(NamedTuple):
    """As kernels/scheduler/triangular_scheduler.cuh reads it."""

    down: int
    across: int
    group_rows: int
    total: int
    per_matrix: int
    first_group: int
    """The tiles of the first rasterisation group."""
    growth: int
    """How many more each later group has than the one before."""

    @classmethod
    def of_product(
        cls, problem: Problem, rows: int, columns: int, group_rows: int = 1
    ) -> "TriangularSchedule":
        down, across = ceil_div(problem.m, rows), ceil_div(problem.n, columns)
        advance = rows * problem.parts
        # The diagonal then crosses every group's tiles alike.
        height = round_up(group_rows, columns // math.gcd(advance, columns))

        def tiles_in(tile_rows: range) -> int:
            return sum(min(across, ceil_div((row + 1) * advance, columns)) for row in tile_rows)

        first, growth = tiles_in(range(min(height, down))), height * height * advance // columns
        groups = (down - 1) // height
        count = groups * first + growth * math.comb(groups, 2)
        count += tiles_in(range(groups * height, down))
        return cls(down, across, height, count * problem.matrices, count, first, growth)
