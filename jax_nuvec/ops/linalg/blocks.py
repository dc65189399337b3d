"""The steps that are not products: the work on diagonal blocks, a factorisation's end, a copy."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from jax_nuvec.gemm.arguments import matrix_struct, scheduler
from jax_nuvec.gemm.matrix import Matrix, ceil_div, power_of_two_from
from jax_nuvec.gemm.tiling import Schedule
from jax_nuvec.ops.linalg.system import System
from jax_nuvec.runtime.arguments import Members
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Launch
from jax_nuvec.runtime.source import Component, Grid, Settings, make_launch

_THREADS, _WARP = 256, 32
# Every thread then loads at least one element.
_LEAST_ORDER = 16
_SIDES_PER_WARP, _ROW_PADDING = 8, 16
# For each column, on Hopper: its latency, and the instructions of a warp.
_FACTOR_CYCLES, _SUBSTITUTION_CYCLES, _SUBSTITUTION_ISSUES = 230, 140, 70
_SCHEDULERS = 4
_LAUNCH_US = 2.0


class Step(ABC):
    @abstractmethod
    def microseconds(self, device: Device) -> float: ...

    @abstractmethod
    def launches(self, device: Device, *, is_last: bool) -> list[Launch]: ...

    @property
    def workspace_end(self) -> int:
        """How many bytes of the workspace must exist."""
        return 0


def _held_order(system: System) -> int:
    """One for all of a system's blocks, so that a short last one needs no kernel of its own."""
    return power_of_two_from(system.order, _LEAST_ORDER, system.block_order)


def _tile_bytes(system: System, rows: int) -> int:
    return rows * (_held_order(system) * system.result.item_bytes + _ROW_PADDING)


def _launch(
    file: str, system: System, device: Device, grid: Grid, own: Component, tiles: Component
) -> Launch:
    dtype = system.result.dtype
    shared: Settings = {
        "Element": dtype,
        "ORDER": _held_order(system),
        "SHARED_BYTES": grid.shared_bytes,
    }
    name = f"nuvec_{file.partition('/')[2]}_{dtype}"
    return make_launch(f"{file}.cu", name, device, grid, Component({}, shared), tiles, own)


def _waves_us(device: Device, blocks: int, shared_bytes: int, cycles: float) -> float:
    """Each block also waits once for its loads, and once for its stores."""
    gpu, resident = device.rates.gpu, min(2, device.blocks_that_fit(shared_bytes))
    waves = ceil_div(blocks, resident * device.multiprocessors)
    return _LAUNCH_US + waves * (2 * gpu.load_latency + cycles) / gpu.cycles_per_us


@dataclass(frozen=True)
class Factor(Step):
    system: System
    pending: Matrix
    """Holds the block, less the products of the columns before it."""
    span: range

    def microseconds(self, device: Device) -> float:
        system, cycles = self.system, len(self.span) * _FACTOR_CYCLES
        return _waves_us(device, system.matrices, _tile_bytes(system, _held_order(system)), cycles)

    def launches(self, device: Device, *, is_last: bool) -> list[Launch]:
        system, span, held = self.system, self.span, _held_order(self.system)
        batch = (system.matrices,)
        members: Members = {
            "given": matrix_struct(self.pending.block(span, span), "const Element"),
            "result": matrix_struct(system.result.block(span, span), "Element"),
            "is_first": int(span.start == 0),
        }
        settings: Settings = {
            "GIVEN_ROW_MAJOR": self.pending.is_row_major,
            "LAUNCHES_DEPENDENTS": not is_last,
        }
        tiles = scheduler((len(span), len(span), 0), batch, Schedule.covering((1, 1), batch, 1, 1))
        grid, own = (
            Grid(system.matrices, _THREADS, _tile_bytes(system, held)),
            Component(members, settings),
        )
        return [_launch("impls/cholesky_block", system, device, grid, own, tiles)]


def _from_last_column(matrix: Matrix) -> Matrix:
    last = matrix.block(range(matrix.rows), range(matrix.columns - 1, matrix.columns))
    return replace(last, columns=matrix.columns, column_stride=-matrix.column_stride)


@dataclass(frozen=True)
class Substitute(Step):
    system: System
    pending: Matrix
    """Holds the right-hand sides, less the products of the unknowns that are already solved."""
    rows: range
    span: range

    @property
    def _warps(self) -> int:
        """Enough to load the triangle, even for one right-hand side."""
        for_sides = ceil_div(self.system.result.rows, _SIDES_PER_WARP)
        least = ceil_div(_held_order(self.system), 16)
        return power_of_two_from(for_sides, least, _THREADS // _WARP)

    @property
    def _schedule(self) -> Schedule:
        sides = self._warps * _SIDES_PER_WARP
        return Schedule.covering((len(self.rows), 1), (self.system.matrices,), sides, 1)

    @property
    def _shared_bytes(self) -> int:
        return _tile_bytes(self.system, _held_order(self.system) + self._warps * _SIDES_PER_WARP)

    def microseconds(self, device: Device) -> float:
        blocks = self._schedule.total
        warps = self._warps * min(2, ceil_div(blocks, device.multiprocessors))
        cycles = max(_SUBSTITUTION_CYCLES, _SUBSTITUTION_ISSUES * warps / _SCHEDULERS)
        return _waves_us(device, blocks, self._shared_bytes, len(self.span) * cycles)

    def launches(self, device: Device, *, is_last: bool) -> list[Launch]:
        system, rows, span = self.system, self.rows, self.span
        triangle = system.triangle.block(span, span)
        given, result = (x.block(rows, span) for x in (self.pending, system.result))
        settings: Settings = {
            "TILE_M": self._warps * _SIDES_PER_WARP,
            "IS_FACTOR": system.is_cholesky,
            "UNIT_DIAGONAL": system.has_unit_diagonal,
            "CONJUGATED": triangle.conjugated,
            "TRIANGLE_ROW_MAJOR": triangle.is_row_major,
            "GIVEN_ROW_MAJOR": given.is_row_major,
            "RESULT_ROW_MAJOR": result.is_row_major,
            "LAUNCHES_DEPENDENTS": not is_last,
        }
        if not system.is_lower:
            given, result, triangle = map(_from_last_column, (given, result, triangle))
            triangle = _from_last_column(triangle.transposed).transposed
        members: Members = {
            "triangle": matrix_struct(triangle, "const Element"),
            "given": matrix_struct(given, "const Element"),
            "result": matrix_struct(result, "Element"),
        }
        tiles = scheduler((len(rows), len(span), 0), (system.matrices,), self._schedule)
        grid = Grid(self._schedule.total, self._warps * _WARP, self._shared_bytes)
        return [
            _launch("impls/substitute", system, device, grid, Component(members, settings), tiles)
        ]


def _launch_by_rows(
    file: str, system: System, device: Device, matrix: Matrix, own: Members
) -> Launch:
    """A warp for each row."""
    batch = (system.matrices,)
    schedule = Schedule.covering((matrix.rows, 1), batch, _THREADS // _WARP, 1)
    tiles = scheduler((matrix.rows, matrix.columns, 0), batch, schedule)
    return _launch(file, system, device, Grid(schedule.total, _THREADS), Component(own, {}), tiles)


@dataclass(frozen=True)
class Finish(Step):
    system: System

    def microseconds(self, device: Device) -> float:
        written = self.system.result.bytes_in((self.system.matrices,)) / 2
        return _LAUNCH_US + written / device.rates.gpu.memory_bytes_per_us

    def launches(self, device: Device, *, is_last: bool) -> list[Launch]:
        result = self.system.result
        members: Members = {"result": matrix_struct(result, "Element")}
        return [_launch_by_rows("passes/finish_cholesky", self.system, device, result, members)]


@dataclass(frozen=True)
class Copy(Step):
    """Of some columns, from a spare area that is oriented as the result is."""

    system: System
    spare: Matrix
    span: range

    @property
    def _blocks(self) -> list[Matrix]:
        rows, result = self.system.rows_from(0), self.system.result
        blocks = (x.block(rows, self.span) for x in (self.spare, result))
        return [x if result.is_row_major else x.transposed for x in blocks]

    def microseconds(self, device: Device) -> float:
        moved = 2 * self._blocks[0].bytes_in((self.system.matrices,))
        return _LAUNCH_US + moved / device.rates.gpu.memory_bytes_per_us

    def launches(self, device: Device, *, is_last: bool) -> list[Launch]:
        given, result = self._blocks
        members: Members = {
            "given": matrix_struct(given, "const Element"),
            "result": matrix_struct(result, "Element"),
        }
        return [_launch_by_rows("passes/copy_panel", self.system, device, result, members)]
