"""Hopper's kernel for a batch of thin matrices that share B. A tile takes several of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from jax_nuvec.gemm.arguments import scheduler
from jax_nuvec.gemm.backends.wgmma.choices import usual_tiles
from jax_nuvec.gemm.backends.wgmma.cost import demand
from jax_nuvec.gemm.backends.wgmma.launch import launch, tensor_map
from jax_nuvec.gemm.backends.wgmma.plan import WgmmaPlan, build
from jax_nuvec.gemm.demand import Demand
from jax_nuvec.gemm.matrix import CACHE_LINE, TMA_ALIGNMENT, power_of_two_from
from jax_nuvec.gemm.methods.base import Method
from jax_nuvec.gemm.plan import Backend, Choice
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.stacks import flattened, stack_axis
from jax_nuvec.gemm.tiling import (
    LARGEST_NARROW_INDEX,
    WARP_TILE_M,
    WARPGROUP_ROWS,
    Schedule,
    Tile,
    widest_swizzle,
)
from jax_nuvec.runtime.arguments import Members, Struct
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Launch, TensorMap
from jax_nuvec.runtime.rates import Rates
from jax_nuvec.runtime.source import Component, Settings

NAME = "wgmma_stacked"

# TMA takes a row of a box at a time, however short it is, and whether it loads or fills it.
_BOX_ROW_CYCLES = 2


@dataclass(frozen=True)
class StackedPlan(WgmmaPlan):
    @cached_property
    def axis(self) -> int:
        axis = stack_axis(self.problem)
        assert axis is not None
        return axis

    @property
    def matrix_rows(self) -> int:
        """That a matrix takes in its stack."""
        return power_of_two_from(self.problem.m, WARP_TILE_M, WARPGROUP_ROWS)

    @property
    def matrices(self) -> int:
        """In a tile."""
        return self.tile.m // self.matrix_rows

    @cached_property
    def stacks(self) -> Problem:
        return flattened(self.problem, self.axis, self.matrix_rows)

    @cached_property
    def schedule(self) -> Schedule:
        """By rows, so that the tiles which read the same matrices run together."""
        rows = self.matrices * self.matrix_rows * self.choice.cluster
        return Schedule.of_product(self.stacks, rows, self.tile.n)

    @property
    def a_rows(self) -> int:
        return self.tile.m

    @property
    def missing_rows(self) -> tuple[int, int]:
        """A's are never trimmed, since they lie between its matrices."""
        return 0, super().missing_rows[1]

    @property
    def box_rows(self) -> int:
        """That TMA loads and stores for a tile, besides B's."""
        (m, n, k), is_k_major = self.tile, self.workspace.a.is_row_major
        stored = 0 if self.problem.result.is_row_major else m // WARP_TILE_M * n
        return self.steps * (m if is_k_major else self.matrices * k) + stored

    def demand(self, rates: Rates) -> Demand:
        asked = demand(self, rates)
        of_a, of_b = asked.readings
        return asked._replace(
            tiles=self.schedule.total * self.choice.cluster,
            busy_cycles=max(asked.busy_cycles, self.box_rows * _BOX_ROW_CYCLES),
            readings=(of_a._replace(rows=self.problem.m, share=of_a.share * self.matrices), of_b),
        )

    def map_of_stack(self, of_one: TensorMap) -> TensorMap:
        """Its box spans a tile's matrices."""
        axes = list(of_one.axes)
        axes[2 + self.axis] = axes[2 + self.axis]._replace(box=self.matrices)
        return replace(of_one, axes=tuple(axes))

    @property
    def dense_scheduler(self) -> Members:
        """The shape and the schedule of the stacks."""
        stacks = self.stacks
        return scheduler((stacks.m, stacks.n, stacks.k), stacks.batch, self.schedule).members


def build_stacked(
    choice: Choice, problem: Problem, device: Device, kind: type[StackedPlan]
) -> StackedPlan | None:
    if stack_axis(problem) is None or choice.ping_pong or choice.stream_k:
        return None
    if not isinstance(plan := build(choice, problem, device, kind), StackedPlan):
        return None
    return plan if plan.matrices > 1 and plan.stacks.m <= LARGEST_NARROW_INDEX else None


def _build(choice: Choice, problem: Problem, device: Device) -> StackedPlan | None:
    if not (plan := build_stacked(choice, problem, device, StackedPlan)):
        return None
    # One box fills the stage, so the rows of an M-major matrix must be one panel.
    a = plan.workspace.a
    return plan if a.is_row_major or plan.matrix_rows * a.item_bytes <= CACHE_LINE else None


def _choices(
    problem: Problem, method: Method, device: Device, tile: Tile | None
) -> Iterator[Choice]:
    if (axis := stack_axis(problem)) is None:
        return
    for shape in usual_tiles(flattened(problem, axis, max(problem.m, WARP_TILE_M)), method, device):
        choice = Choice(NAME, method, shape, alignment=TMA_ALIGNMENT)
        yield choice
        if shape.m == WARPGROUP_ROWS:
            yield choice._replace(resident=2)
        elif shape.n >= 128:
            yield choice._replace(cluster=2)


def _launch(plan: StackedPlan) -> Launch:
    a, rows, batch = plan.workspace.a, plan.matrix_rows, plan.problem.batch
    height, width = (rows, plan.tile.k) if a.is_row_major else (plan.tile.k, rows)
    row_bytes = widest_swizzle(width * a.item_bytes)
    of_one = tensor_map(a, batch, height, row_bytes, to_tf32=plan.loop.rounds_on_load)
    dense = plan.dense_scheduler
    order: Members = {"tiles": dense["schedule"], "stacks": dense["shape"]}
    members: Members = {
        "a_maps": [plan.map_of_stack(of_one)],
        "schedule": Struct("StackedSchedule", order, "scheduler/stacked_scheduler.cuh"),
    }
    settings: Settings = {
        "A_MATRICES": plan.matrices,
        "STACK_AXIS": plan.axis,
        "STACKED_ROWS": rows,
    }
    return launch(plan, Component(members, settings))


def _runs(method: Method, device: Device) -> bool:
    """Scales, packed codes and a fallback are all found by the rows of one matrix."""
    loop = method.wgmma
    is_plain = loop and not (loop.has_tf32_fallback or loop.reads_only_k_major or method.decodes)
    return bool(is_plain) and device.capabilities.has_wgmma


BACKEND = Backend(
    NAME,
    runs=_runs,
    choices=_choices,
    build=_build,
    demand=StackedPlan.demand,
    launch=_launch,
    takes_complex=False,
    takes_padded_rows=True,
)
