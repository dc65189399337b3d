"""Plans for row_sum.cu: one pass, and further ones over the sums of a long row's parts.

The order of summation follows from the row length and the dtype alone, so every plan is
batch-invariant.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jax_nuvec.gemm.matrix import CACHE_LINE, ITEM_BYTES, ceil_div, power_of_two_from, round_up
from jax_nuvec.runtime.device import Device

NAME = "row_sum"

_LOAD_BYTES = 16
# That leaves a thread 64 registers, which hold this many of its reads without a spill.
_FEWEST_RESIDENT_THREADS = 1024
_MOST_LOADS, _MOST_STAGED_READS = 8, 48
_MOST_ROUNDS = 16


class Choices(NamedTuple):
    threads: int = 256
    """In a block: a power of two."""
    thread_bytes: int = 96
    """A row gets more lanes, and a thread fewer rows, to keep a thread's share under this."""
    part_bytes: int = 32768
    """A longer row is cut into parts. A multiple of a cache line."""
    always_staged: bool = False
    """Whether aligned rows go through shared memory too."""


USUAL_CHOICES = Choices()


@dataclass(frozen=True)
class Pass:
    rows: int
    length: int
    dtype: str
    part_length: int
    run: int
    """Elements that a thread reads at a time."""
    is_staged: bool
    """Whether the block copies its span to shared memory, and reads its runs from there."""
    threads: int
    lanes: int
    """Threads that share a row, or a part."""
    rounds: int
    """Rows that each thread has a share in."""

    @property
    def parts(self) -> int:
        return ceil_div(self.length, self.part_length)

    @property
    def rows_per_block(self) -> int:
        return self.threads // self.lanes * self.rounds

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows, self.rows_per_block) * self.parts

    @property
    def resident(self) -> int:
        """The blocks that the registers of an SM must hold."""
        return _FEWEST_RESIDENT_THREADS // self.threads

    @property
    def shared_bytes(self) -> int:
        """One load more than the span, which may start anywhere in its first."""
        span = self.rows_per_block * self.part_length * ITEM_BYTES[self.dtype]
        return round_up(span, _LOAD_BYTES) + _LOAD_BYTES if self.is_staged else 0

    @property
    def workspace_bytes(self) -> int:
        return round_up(4 * self.rows * self.parts, CACHE_LINE) if self.parts > 1 else 0


def _plan_pass(rows: int, length: int, dtype: str, device: Device, choices: Choices) -> Pass:
    item_bytes, threads = ITEM_BYTES[dtype], choices.threads
    run = math.gcd(length, _LOAD_BYTES // item_bytes)
    is_staged = choices.always_staged or run * item_bytes < _LOAD_BYTES
    most_reads = _MOST_STAGED_READS if is_staged else _MOST_LOADS
    longest = min(choices.part_bytes // item_bytes, threads * most_reads * run)
    if (parts := ceil_div(length, longest)) > 1:
        part_length = round_up(ceil_div(length, parts), CACHE_LINE // item_bytes)
        return Pass(rows, length, dtype, part_length, run, is_staged, threads, threads, 1)

    # Straight from global memory, the lanes of a row read whole cache lines together.
    fewest = 1 if is_staged else power_of_two_from(length // run, 1, CACHE_LINE // _LOAD_BYTES)
    lanes = power_of_two_from(ceil_div(length * item_bytes, choices.thread_bytes), fewest, threads)
    rounds = min(
        choices.thread_bytes * lanes // (length * item_bytes),
        _MOST_ROUNDS if is_staged else _MOST_LOADS // ceil_div(length // run, lanes),
        # A small array is better spread over every SM.
        rows * lanes // (threads * device.multiprocessors),
    )
    return Pass(rows, length, dtype, length, run, is_staged, threads, lanes, max(rounds, 1))


def plan_row_sum(
    rows: int, length: int, dtype: str, device: Device, choices: Choices = USUAL_CHOICES
) -> tuple[Pass, ...]:
    first = _plan_pass(rows, length, dtype, device, choices)
    if first.parts == 1:
        return (first,)
    return first, *plan_row_sum(rows, first.parts, "f32", device, choices)
