"""Scales each row of an f32 operand, and decomposes its values into two f16 parts."""

from dataclasses import dataclass
from typing import Any

from jax_nuvec.gemm.arguments import embedding_type, matrix_struct, scheduler
from jax_nuvec.gemm.embedding import first_rows
from jax_nuvec.gemm.matrix import TMA_ALIGNMENT, Matrix, ceil_div, power_of_two_from
from jax_nuvec.gemm.tiling import Schedule
from jax_nuvec.gemm.workspace import OperandPass
from jax_nuvec.runtime.arguments import Members
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Launch
from jax_nuvec.runtime.source import Component, Grid, Settings, make_launch

# A row alternates between this many high parts and as many low ones, as in parts.cuh.
PART_RUN = 32
_VALUES_PER_THREAD = 32
_LARGEST_CLUSTER = 8
# A block reads all but its last round twice. L2 keeps the rounds of every block up to this many.
_ROUNDS_IN_L2 = 2


def segment_shift(operand: Matrix) -> int:
    """K is cut into at most 32 segments, each of 2 to this power runs."""
    return ((ceil_div(operand.columns, PART_RUN) - 1) // 32).bit_length()


def loads_quads(operand: Matrix) -> bool:
    """Whether its rows are aligned, and no load of 16 bytes along K would mix two of them."""
    is_interleaved = operand.embedding == (2, 1) and operand.is_row_major
    return operand.longest_run(4) == 4 and not is_interleaved


def scaled_rows(operand: Matrix) -> Matrix:
    """Those that have a scale. A complex value's second row is made from its first."""
    return first_rows(operand) if operand.embedding == (2, 2) else operand


@dataclass(frozen=True)
class Decompose(OperandPass):
    row_scales: Matrix
    """A `RowScale` of parts.cuh for each of `scaled_rows`."""
    part_depth: int = 0
    """If not 0, each part of a split K has scales of its own, and so need be read only once."""

    verb = "splits"

    def microseconds(self, rates: Any) -> float:
        source = self.source
        slowdown = 0 if source.is_row_major else rates.decompose_column_slowdown
        if source.alignment < TMA_ALIGNMENT:
            slowdown += rates.decompose_unaligned_slowdown
        moved = self.moved_bytes * (1 + slowdown + rates.decompose_row_values / source.columns)
        start = rates.second_operand_us if self.is_second else rates.decompose_us
        return start + moved / rates.decompose_bytes_per_us

    def launch(self, device: Device) -> Launch:
        """Gives a row enough threads to stay in registers, if a block or a cluster has them."""
        source = scaled_rows(self.source)
        depth = min(self.part_depth or source.columns, source.columns)
        threads, row_threads = 256, ceil_div(depth, _VALUES_PER_THREAD)
        if source.is_row_major:
            rows_per_block = threads // power_of_two_from(row_threads, 32, threads)
            rounds = ceil_div(row_threads, threads)
            blocks = rounds if rounds > _ROUNDS_IN_L2 else 1
        else:
            rows_per_block, threads = 16, 512 if depth > 4096 else 256
            blocks = ceil_div(row_threads * rows_per_block, threads)
        most = _LARGEST_CLUSTER if device.capabilities.has_wgmma else 1
        cluster, batch = power_of_two_from(blocks, 1, most), self.row_scales.own_batch(self.batch)
        is_aligned = loads_quads(source)
        schedule = Schedule.covering((source.rows, 1), batch, rows_per_block, 1)
        members: Members = {
            "source": matrix_struct(source, "const f32"),
            "parts": matrix_struct(self.prepared, "f16"),
            "row_scales": matrix_struct(self.row_scales, "RowScale"),
            "segment_shift": segment_shift(source),
        }
        settings: Settings = {
            "INDEPENDENT": self.is_second,
            "LAUNCHES_DEPENDENTS": True,
            "K_MAJOR": source.is_row_major,
            "EmbeddingOfSource": embedding_type(source),
            "ROWS_PER_SCALE": self.source.rows // source.rows,
            "ALIGNED": is_aligned,
            "ROWS": rows_per_block,
            "RESIDENT_BLOCKS": (1024 if is_aligned else 512 if source.embedding else 768)
            // threads,
        }
        tiles = scheduler((source.rows, 1, source.columns), batch, schedule, self.part_depth)
        grid = Grid(schedule.total * cluster, threads, cluster=cluster)
        own = Component(members, settings)
        return make_launch("passes/decompose.cu", "nuvec_decompose", device, grid, own, tiles)
