"""The mma kernel for unaligned 16-bit operands, which it loads in whole pieces and realigns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from jax_nuvec.gemm.backends import mma
from jax_nuvec.gemm.demand import Demand
from jax_nuvec.gemm.matrix import TMA_ALIGNMENT, Matrix, round_up
from jax_nuvec.gemm.methods.base import Method
from jax_nuvec.gemm.methods.plain import NATIVE
from jax_nuvec.gemm.plan import Choice
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import Tile
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.rates import Rates

NAME = "mma_realigning"

_PIECE = 8
_SWIZZLE_BYTES = 1024
# For each piece that a thread realigns in a stage. At the hardware's limit of 255, it spills.
_REGISTERS, _MOST_REGISTERS = 2, 254
# Of a warp, for each piece of a lane.
_REALIGNING_CYCLES = 86
# Of a warp, for a tile.
_SETUP_CYCLES = 600


def _is_realigned(operand: Matrix) -> bool:
    """cp.async takes pieces of 8 bytes for less than it costs to move them."""
    return operand.longest_run(4) < 4


def _ends_inside_a_piece(operand: Matrix, batch: tuple[int, ...]) -> bool:
    last = operand.block(
        range(operand.rows - 1, operand.rows),
        range(operand.columns - 1, operand.columns),
        [size - 1 for size in batch],
    )
    return (last.offset_bytes + operand.item_bytes) % TMA_ALIGNMENT > 0


@dataclass(frozen=True)
class RealigningPlan(mma.MmaPlan):
    @cached_property
    def realigned(self) -> tuple[tuple[int, int], ...]:
        """For A and B, the stored rows to realign in a stage, and the pieces in each."""
        (m, n, k), sides = self.tile, []
        for operand, extent in (self.problem.a, m), (self.problem.b, n):
            rows, width = (extent, k) if operand.is_row_major else (k, extent)
            sides.append((rows * _is_realigned(operand), width // _PIECE))
        return tuple(sides)

    @property
    def divides_evenly(self) -> bool:
        """As realigning_copy.cuh asks."""
        return all(
            self.threads % (_PIECE * across) == 0 and rows * across % self.threads == 0
            for rows, across in self.realigned
            if rows
        )

    @cached_property
    def piece_bytes(self) -> tuple[int, ...]:
        sides = zip(self.realigned, (self.problem.a, self.problem.b), strict=True)
        return tuple(
            TMA_ALIGNMENT if rows else x.longest_run(_PIECE) * x.item_bytes
            for (rows, _), x in sides
        )

    @property
    def spare_bytes(self) -> tuple[int, ...]:
        """Rounded, so that each stage starts where the swizzle does."""
        return tuple(round_up(rows * TMA_ALIGNMENT, _SWIZZLE_BYTES) for rows, _ in self.realigned)

    @cached_property
    def peeled_depth(self) -> int:
        """Peeling may save a step. It also keeps the last piece from reaching past its buffer,
        which compute-sanitizer would report though cp.async reads only a part of it.
        """
        problem = self.problem
        operands = filter(_is_realigned, (problem.a, problem.b))
        overhangs = any(_ends_inside_a_piece(x, problem.batch) for x in operands)
        return _PIECE * (overhangs or 0 < problem.depth % self.tile.k <= _PIECE)

    @property
    def pieces(self) -> int:
        """That a thread realigns in a stage."""
        return sum(rows * across for rows, across in self.realigned) // self.threads

    @cached_property
    def registers(self) -> int:
        return super().registers + round_up(_REGISTERS * self.pieces, 8)

    def demand(self, rates: Rates) -> Demand:
        asked, steps = super().demand(rates), self.steps
        each_warp = steps * self.pieces * _REALIGNING_CYCLES + _SETUP_CYCLES
        busy = asked.busy_cycles + each_warp * self.threads / 128
        alone = max(busy, asked.latency_cycles + each_warp * rates.mma.lone_slowdown)
        # Only another block can hide the wait for a tile's first stage.
        return asked._replace(busy_cycles=busy, latency_cycles=alone + rates.gpu.load_latency)


def _serves(problem: Problem) -> bool:
    return _is_realigned(problem.a) or _is_realigned(problem.b)


def _build(choice: Choice, problem: Problem, device: Device) -> mma.MmaPlan | None:
    plan = mma.build(choice, problem, device, RealigningPlan) if _serves(problem) else None
    if not isinstance(plan, RealigningPlan) or plan.workspace.passes_before:
        return None
    return plan if plan.divides_evenly and plan.registers <= _MOST_REGISTERS else None


def _choices(
    problem: Problem, method: Method, device: Device, tile: Tile | None
) -> Iterator[Choice]:
    if _serves(problem):
        usual = mma.BACKEND.choices(problem, method, device, tile)
        yield from (x._replace(kernel=NAME) for x in usual if x.alignment == 1)


BACKEND = replace(
    mma.BACKEND,
    name=NAME,
    runs=lambda method, device: method is NATIVE,
    choices=_choices,
    build=_build,
    demand=RealigningPlan.demand,
    launch=partial(mma.launch, file="impls/realigning_gemm.cu"),
    tile_sizes=None,
    invariant_depths=range(0),
    takes_groups=False,
)
