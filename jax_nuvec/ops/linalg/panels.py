"""A product by a triangle, `result = given @ triangle.T`, as a few products that skip its zeros.

Each gives one panel of columns. In place, the panel that reads the most goes first, so that none
reads what an earlier one has replaced. It passes through the workspace, since it reads itself.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jax_nuvec.gemm.matrix import Matrix, ceil_div, round_up
from jax_nuvec.gemm.planner import Constraints
from jax_nuvec.gemm.problem import Output, Problem
from jax_nuvec.ops.base.lowering import NoKernel
from jax_nuvec.ops.linalg.blocks import Copy, Step
from jax_nuvec.ops.linalg.recursion import spare_for, workspace_limit
from jax_nuvec.ops.linalg.system import System
from jax_nuvec.ops.linalg.updates import Planner, Update
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Address

# Narrower panels skip more zeros, and decompose their operands more often.
_PANELS, _LEAST_WIDTH = 8, 1024


def is_worth_panels(order: int) -> bool:
    return order >= 4 * _LEAST_WIDTH


@dataclass(frozen=True)
class Panel:
    system: System
    target: Matrix
    span: range

    @property
    def blocks(self) -> tuple[Matrix, ...]:
        system, span, rows = self.system, self.span, self.system.rows_from(0)
        summed = range(span.stop) if system.is_lower else range(span.start, system.order)
        return (
            system.given.block(rows, summed),
            system.triangle.block(span, summed),
            self.target.block(rows, span),
        )

    @property
    def problem(self) -> Problem:
        a, b, target = (replace(x, offset_bytes=0) for x in self.blocks)
        return Problem((self.system.matrices,), a, b, (Output(target),)).numbered()


def _steps(system: System, device: Device, constraints: Constraints) -> Iterator[Step]:
    width = round_up(max(ceil_div(system.order, _PANELS), _LEAST_WIDTH), system.block_order)
    spans = [range(system.order)[x : x + width] for x in range(0, system.order, width)]
    planner, rows = Planner(device, constraints, system.flops / len(spans)), system.rows_from(0)
    limit = workspace_limit(system, device, constraints)
    for span in reversed(spans) if system.is_lower else spans:
        target, size = spare_for(system, rows, span) if system.is_in_place else (system.result, 0)
        panel = Panel(system, target, span)
        plan = size <= limit and planner.plan(panel.problem, limit - size, overwrites=False)
        if not plan:
            raise NoKernel(f"no plan of its products fits {limit:,} bytes of workspace")
        planner.adopt(plan)
        yield Update(panel, plan, Address(system.workspace_buffer, size))
        if system.is_in_place:
            yield Copy(system, target, span)


@functools.lru_cache(maxsize=16)
def steps_of(system: System, device: Device, constraints: Constraints) -> tuple[Step, ...]:
    constraints.require_compatible()
    return (*_steps(system, device, constraints),)
