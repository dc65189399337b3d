"""Stacks dense, M-major matrices of under 16 rows with no padding between them, on Hopper."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from jax_nuvec.gemm.backends.wgmma import stacked
from jax_nuvec.gemm.backends.wgmma.launch import launch, tensor_map
from jax_nuvec.gemm.demand import Demand
from jax_nuvec.gemm.epilogue_source import epilogue
from jax_nuvec.gemm.matrix import TMA_ALIGNMENT, Matrix
from jax_nuvec.gemm.methods.base import Method, WgmmaLoop
from jax_nuvec.gemm.plan import Choice
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import LARGEST_NARROW_INDEX, WARP_TILE_M, Tile
from jax_nuvec.runtime.arguments import Members, Struct
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Launch
from jax_nuvec.runtime.rates import Rates
from jax_nuvec.runtime.source import Component, Settings

NAME = "wgmma_narrow"


def _as_one_row(matrix: Matrix) -> Matrix:
    columns = matrix.rows * matrix.columns
    return replace(matrix, rows=1, columns=columns, row_stride=0, column_stride=1)


def _with_aligned_columns(matrix: Matrix) -> Matrix:
    """Stands for it where alignment is judged, since no load starts at one of its columns."""
    return replace(matrix, column_stride=4 * WARP_TILE_M)


@dataclass(frozen=True)
class NarrowPlan(stacked.StackedPlan):
    @cached_property
    def loop(self) -> WgmmaLoop:
        loop = super().loop
        if self.method.is_guarded:
            return loop
        return loop._replace(
            header=lambda _: "mainloop/wgmma_narrow.cuh",
            reads_a_into_registers=lambda a: True,
            fragment_registers=lambda tile: tile.k * self.problem.a.item_bytes // 8,
        )

    @property
    def matrix_rows(self) -> int:
        return self.problem.m

    @property
    def matrices(self) -> int:
        return self.tile.m // WARP_TILE_M * (WARP_TILE_M // self.problem.m)

    @property
    def box_depth(self) -> int:
        """As in narrow_operand.cuh. No side of a box may pass 256."""
        return 16 if self.problem.m > 8 else 32

    @property
    def box_rows(self) -> int:
        return self.steps * self.matrices * self.tile.k // self.box_depth

    @cached_property
    def stores_by_tma(self) -> bool:
        return False

    def demand(self, rates: Rates) -> Demand:
        workspace = replace(self.workspace, a=_with_aligned_columns(self.problem.a))
        asked = stacked.StackedPlan.demand(replace(self, workspace=workspace), rates)
        of_a, of_b = asked.readings
        return asked._replace(readings=(of_a._replace(by_panels=False), of_b))


def _serves(problem: Problem) -> bool:
    matrices = problem.a, *problem.results
    are_dense = all((x.row_stride, x.column_stride) == (1, problem.m) for x in matrices)
    is_narrow = 1 < problem.m < WARP_TILE_M and problem.m * problem.k <= LARGEST_NARROW_INDEX
    is_aligned = _as_one_row(problem.a).alignment >= TMA_ALIGNMENT
    return are_dense and is_narrow and is_aligned and not problem.is_mixed


def _build(choice: Choice, problem: Problem, device: Device) -> stacked.StackedPlan | None:
    if not _serves(problem):
        return None
    # So that the method does not repack it.
    aligned = replace(problem, a=_with_aligned_columns(problem.a))
    plan = stacked.build_stacked(choice, aligned, device, NarrowPlan)
    if not plan or plan.workspace.a != aligned.a:
        return None
    return replace(plan, problem=problem, workspace=replace(plan.workspace, a=problem.a))


def _choices(
    problem: Problem, method: Method, device: Device, tile: Tile | None
) -> Iterator[Choice]:
    if _serves(problem):
        usual = stacked.BACKEND.choices(problem, method, device, tile)
        yield from (x._replace(kernel=NAME) for x in usual)


def _launch(plan: NarrowPlan) -> Launch:
    problem, dense = plan.problem, plan.dense_scheduler
    row_bytes = plan.box_depth * problem.m * problem.a.item_bytes
    of_one = tensor_map(
        _as_one_row(problem.a), problem.batch, 1, row_bytes, to_tf32=plan.loop.rounds_on_load
    )
    order: Members = {"tiles": dense["schedule"]}
    of_a = plan.map_of_stack(replace(of_one, swizzle_bytes=0))
    members: Members = {
        "a_maps": [of_a],
        "result_maps": [of_a],  # unused, but the driver encodes it
        "shape": dense["shape"],
        "schedule": Struct("NarrowSchedule", order, "scheduler/narrow_scheduler.cuh"),
    }
    settings: Settings = {
        "STACK_AXIS": plan.axis,
        "NARROW_ROWS": problem.m,
        "RESULT_RUN": math.gcd(*(_as_one_row(x).longest_run(8) for x in problem.results)),
        "HELD_SUBTILES": 0,
    }
    return launch(plan, Component(members, settings), epilogue(problem, row_axes=[plan.axis]))


BACKEND = replace(
    stacked.BACKEND,
    name=NAME,
    choices=_choices,
    build=_build,
    demand=NarrowPlan.demand,
    launch=_launch,
    takes_padded_rows=False,
)
