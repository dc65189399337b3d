"""What a kernel asks of the GPU, in terms that the cost model can compare between kernels."""

import math
from typing import Any, NamedTuple

from jax_nuvec.gemm.matrix import CACHE_LINE, Matrix

_LONGEST_BURST = 4 * CACHE_LINE


class Reading(NamedTuple):
    """One tile's reading of one operand."""

    operand: Matrix
    rows: float
    """Along M for A, and along N for B."""
    step_bytes: int
    """Of each row, at a time."""
    share: float = 1
    """How much of it comes from L2."""
    by_panels: bool = False
    """Whether rows are cut evenly into swizzled panels, each read on its own."""

    @property
    def row_bytes(self) -> float:
        """How many neighbouring bytes are read together."""
        width = (
            self.step_bytes if self.operand.is_row_major else self.rows * self.operand.item_bytes
        )
        return min(width, _LONGEST_BURST)

    @property
    def cuts_rows(self) -> bool:
        """A tile that spans the stored rows reads one long run instead."""
        whole = self.operand.as_stored.columns * self.operand.item_bytes
        return self.row_bytes < whole and not self.operand.packed

    def l2_bytes_per_k(self, gpu: Any) -> float:
        row_bytes, alignment = min(self.row_bytes, CACHE_LINE), self.operand.alignment
        if self.by_panels:
            row_bytes = math.gcd(int(self.row_bytes), CACHE_LINE)
        extra = 0
        if self.cuts_rows or self.by_panels:
            extra = gpu.row_bytes if row_bytes < CACHE_LINE else 0
            if alignment < row_bytes:
                by_alignment = {64: gpu.row_bytes_at_64, 32: gpu.row_bytes_at_32}
                extra += by_alignment.get(alignment, gpu.row_bytes_below_32)
        rows = min(self.rows, self.operand.rows)
        return self.share * rows * self.operand.value_bytes * (1 + extra / row_bytes)


class Demand(NamedTuple):
    start_us: float
    tiles: int
    """A tile is one block's work, and the figures below are for one."""
    resident: float
    """Tiles that one SM works on at once."""
    busy_cycles: float
    """Of the SM's most heavily used unit."""
    latency_cycles: float
    """From start to end, with the SM to itself."""
    depth: float
    written: tuple[float, float]
    """The rows and columns of results that are stored together."""
    readings: tuple[Reading, Reading]
    last_wave: float = 1
    """As a share of a whole tile's time."""
