"""Cuts a system in halves, down to diagonal blocks, so that nearly all its work is products.

Once the columns of one half are solved, a product subtracts them from the other half's. A
factorisation does so on and below the diagonal, and factors each block before it solves by it.

True f32's guard may compute a result again from the product's input, so such a product cannot
overwrite that. Pending columns then move between the result and a spare area of the workspace.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jax_nuvec.gemm.matrix import CACHE_LINE, Matrix, ceil_div, round_up
from jax_nuvec.gemm.planner import Constraints
from jax_nuvec.ops.base.lowering import NoKernel
from jax_nuvec.ops.linalg.blocks import Factor, Finish, Step, Substitute
from jax_nuvec.ops.linalg.system import System
from jax_nuvec.ops.linalg.updates import Planner, Subtraction, Update
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Address, Program

_LEAST_WORKSPACE_BYTES = 1 << 20
# Narrower squares on the diagonal are a small part of their panel, and not worth a launch.
_SYMMETRIC_BLOCKS = 4
_STRIPS = 1, 2, 4, 8


class _Spare(NamedTuple):
    matrix: Matrix
    """Is indexed as the result is, but exists only for one panel."""
    size: int


def spare_for(system: System, rows: range, columns: range) -> _Spare:
    """At the start of the workspace, and oriented as the result is."""
    result = system.result
    height, width = map(len, (rows, columns) if result.is_row_major else (columns, rows))
    pitch = round_up(width, CACHE_LINE // result.item_bytes)
    # Some kernels are compiled for their strides, so a vector's stay as they are.
    stride = pitch if result.is_whole else 0
    strides = (stride, 1) if result.is_row_major else (1, stride)
    before = rows.start * strides[0] + columns.start * strides[1]
    matrix = replace(
        result,
        row_stride=strides[0],
        column_stride=strides[1],
        batch_strides=(height * pitch * (system.matrices > 1),),
        buffer=system.workspace_buffer,
        offset_bytes=-before * result.item_bytes,
    )
    return _Spare(
        matrix, round_up(system.matrices * height * pitch * result.item_bytes, CACHE_LINE)
    )


def workspace_limit(system: System, device: Device, constraints: Constraints) -> int:
    """XLA's libraries take column-major operands, so it usually copies the larger one."""
    largest = max(x.bytes_in((system.matrices,)) for x in (system.result, system.triangle))
    allowed = device.workspace_limit(constraints.max_workspace_bytes)
    return min(max(largest, _LEAST_WORKSPACE_BYTES), allowed)


def _in_strips(panel: Subtraction, count: int) -> Iterator[Subtraction]:
    """Each strip of a factorisation's panel is a symmetric square, and the rows below that."""
    width = round_up(ceil_div(len(panel.span), count), panel.system.block_order)
    for start in range(0, len(panel.span), width):
        strip = panel.span[start : start + width]
        yield replace(panel, rows=strip, span=strip, is_symmetric=True)
        yield replace(panel, rows=panel.system.rows_from(strip.stop), span=strip)


class _Recursion:
    def __init__(self, system: System, device: Device, constraints: Constraints) -> None:
        constraints.require_compatible()
        self.system, self.device = system, device
        self.tile, self.is_invariant = constraints.tile, constraints.batch_invariant
        self.limit = workspace_limit(system, device, constraints)
        # Each size of a split K's sum is a kernel of its own, and a factorisation has many sizes.
        if system.is_cholesky and not constraints.split_k:
            constraints = constraints._replace(split_k=1)
        blocks = ceil_div(system.order, system.block_order)
        self.planner = Planner(device, constraints, system.flops / blocks)

    def solve(self, span: range, pending: Matrix, spare: _Spare | None) -> Iterator[Step]:
        """`pending` holds these columns. A `spare` that is in use covers them too."""
        system = self.system
        if (blocks := ceil_div(len(span), system.block_order)) == 1:
            if system.is_cholesky:
                yield Factor(system, pending, span)
            if rows := system.rows_from(span.stop):
                yield Substitute(system, pending, rows, span)
            return
        cut = ceil_div(blocks, 2) * system.block_order
        first, second = (span[:cut], span[cut:]) if system.is_lower else (span[cut:], span[:cut])
        yield from self.solve(first, pending, spare)
        updates, pending, spare = self._subtract(first, second, pending, spare)
        for update in updates:
            self.planner.adopt(update.plan)
        yield from updates
        yield from self.solve(second, pending, spare)

    def _subtract(
        self, solved: range, span: range, pending: Matrix, spare: _Spare | None
    ) -> tuple[Sequence[Update], Matrix, _Spare | None]:
        """The steps, and where they leave the pending columns."""
        system = self.system
        plan = functools.partial(self._updates, solved, span, pending)
        if not system.lies_in_result(pending):
            ways = [(plan(system.result, spare), system.result, spare)]
        else:
            other = spare or spare_for(system, system.rows_from(span.start), span)
            in_place = plan(system.result, spare, overwrites=True), system.result, spare
            ways = [in_place, (plan(other.matrix, other), other.matrix, other)]
        if not any(updates for updates, *_ in ways):
            tile = f"has the tile {tuple(self.tile)} and " if self.tile else ""
            raise NoKernel(f"no plan of its products {tile}fits {self.limit:,} bytes of workspace")
        return min(ways, key=lambda way: self._microseconds(way[0]))

    def _microseconds(self, updates: Sequence[Update]) -> float:
        return sum(x.microseconds(self.device) for x in updates) or float("inf")

    def _updates(
        self,
        solved: range,
        span: range,
        source: Matrix,
        target: Matrix,
        spare: _Spare | None,
        overwrites: bool = False,
    ) -> Sequence[Update]:
        """The fastest products for one panel, or none if they cannot run this way."""
        system, rows = self.system, self.system.rows_from(span.start)
        workspace = Address(system.workspace_buffer, spare.size if spare else 0)
        if workspace.offset > self.limit:
            return []

        def planned(*parts: Subtraction) -> Sequence[Update]:
            room, needed = self.limit - workspace.offset, [x for x in parts if x.rows]
            plans = [self.planner.plan(x.problem, room, overwrites=overwrites) for x in needed]
            updates = [Update(x, y, workspace) for x, y in zip(needed, plans, strict=True) if y]
            return updates if all(plans) else []

        whole = Subtraction(system, source, target, rows, solved, span)
        ways = [planned(whole)]
        is_wide = len(span) >= _SYMMETRIC_BLOCKS * system.block_order
        # A mirrored product never overwrites, and has other bits than a whole one.
        if system.is_cholesky and is_wide and not (overwrites or self.is_invariant):
            # Slabs cannot cut a symmetric product, so where memory is short, strips do.
            is_short = any(x.plan.first_slab for x in ways[0])
            ways += (planned(*_in_strips(whole, x)) for x in (_STRIPS if is_short else _STRIPS[:1]))
        return min(ways, key=self._microseconds)


@functools.lru_cache(maxsize=64)
def steps_of(system: System, device: Device, constraints: Constraints) -> tuple[Step, ...]:
    steps = _Recursion(system, device, constraints).solve(range(system.order), system.given, None)
    return *steps, *[Finish(system)] * system.is_cholesky


def workspace_bytes(steps: Sequence[Step]) -> int:
    return max(x.workspace_end for x in steps)


@functools.lru_cache(maxsize=16)
def program_of(system: System, steps: tuple[Step, ...], device: Device) -> Program:
    launches = (x for step in steps for x in step.launches(device, is_last=step is steps[-1]))
    overwrites = (system.given.buffer,) * system.is_in_place
    return Program(tuple(launches), workspace_bytes(steps), overwrites)
