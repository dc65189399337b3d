"""What one FP8 scale covers, and how cuBLASLt is asked for a product."""

from dataclasses import dataclass
from enum import Enum

from jax_nuvec.gemm.matrix import SCALE_BLOCK, round_up
from jax_nuvec.runtime.device import Device

BLOCK = SCALE_BLOCK
ALIGNMENT = 16
"""Of FP8 rows, in elements: for cuBLASLt, and for the quantising kernel's stores."""

# Scaling a smaller result in a pass of its own takes less time than a call for each matrix.
_FEWEST_ELEMENTS_FOR_A_CALL = 2**21
# Well within what a grid's last axis holds.
_MOST_MATRICES_PER_CALL = 2**15
# cuBLASLt 13.5.1 and 13.6.0 may refuse a size of 1. N and K are padded further anyway.
_FEWEST_ROWS = 2
_SIZE_LIMIT = 2**31

Shape = tuple[int, ...]


def blocks_in(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


class Granularity(Enum):
    TENSOR = "tensor"
    ROW = "row"
    STRIP = (1, BLOCK)
    TILE = (BLOCK, BLOCK)

    @property
    def spans_k(self) -> bool:
        return self in (Granularity.TENSOR, Granularity.ROW)

    @property
    def spans_rows(self) -> bool:
        return self in (Granularity.TENSOR, Granularity.TILE)

    def scale_shape(self, rows: int, k: int) -> tuple[int, int]:
        """For one matrix."""
        if self is Granularity.TENSOR:
            return 1, 1
        return blocks_in(rows) if self.spans_rows else rows, 1 if self.spans_k else blocks_in(k)

    def __str__(self) -> str:
        return self.value if isinstance(self.value, str) else "x".join(map(str, self.value))


@dataclass(frozen=True)
class ScaledPlan:
    matrices: int
    matrices_per_call: int
    m: int
    n: int
    k: int
    """The three sizes are padded as cuBLASLt needs."""
    granularities: tuple[Granularity, Granularity]
    """A pair that cuBLASLt has, to which coarser scales are repeated."""
    scales_afterwards: bool
    """Whether cuBLASLt gives its f32 accumulators, for XLA to finish."""


def _granularities(a_scale: Shape, b_scale: Shape, m: int, n: int) -> tuple[Granularity, ...]:
    if a_scale[-1] == b_scale[-1] == 1:
        return (Granularity.TENSOR if a_scale[-2] == b_scale[-2] == 1 else Granularity.ROW,) * 2
    if b_scale[-2] in (1, blocks_in(n)):
        return Granularity.STRIP, Granularity.TILE
    is_tiled = m > 1 and a_scale[-2] in (1, blocks_in(m))
    return Granularity.TILE if is_tiled else Granularity.STRIP, Granularity.STRIP


def why_too_large(sizes: Shape) -> str | None:
    """Why cuBLASLt cannot take a product of these sizes, which are as for `plan_scaled_product`."""
    for name, size in zip("MNK", sizes[1:], strict=True):
        if round_up(size, ALIGNMENT) >= _SIZE_LIMIT:
            return f"cuBLASLt takes sizes up to {_SIZE_LIMIT - ALIGNMENT:,}, and {name} is {size:,}"
    return None


def plan_scaled_product(
    sizes: Shape, a_scale: Shape, b_scale: Shape, device: Device, *, batch_invariant: bool
) -> ScaledPlan:
    """`sizes` are the number of matrices, M, N and K. A scale's shape is that of a stack."""
    if reason := why_too_large(sizes):
        raise ValueError(f"jax_nuvec cannot run this FP8 product, since {reason}")
    matrices, m, n, k = sizes
    of_a, of_b = _granularities(a_scale, b_scale, m, n)
    if batch_invariant:
        # The choice must not depend on M, and one row's scale looks like a tensor's.
        of_a, of_b = (Granularity.ROW,) * 2 if of_a.spans_k else (Granularity.STRIP, of_b)
    # Only a scalar scale can serve a whole batch in one call.
    is_shared = of_a is Granularity.TENSOR and a_scale[0] == b_scale[0] == 1
    are_small = matrices > 1 and m * n < _FEWEST_ELEMENTS_FOR_A_CALL and not batch_invariant
    lacks_mode = of_a is Granularity.ROW and not device.capabilities.has_fp8_row_and_block_scales
    afterwards = of_a.spans_k and not is_shared and (are_small or lacks_mode)
    per_call = _MOST_MATRICES_PER_CALL if (is_shared or afterwards) and not batch_invariant else 1
    if not of_a.spans_k or (matrices > per_call == 1) or batch_invariant:
        m = round_up(m, ALIGNMENT)
    m, n, k = max(m, _FEWEST_ROWS), round_up(n, ALIGNMENT), round_up(k, ALIGNMENT)
    return ScaledPlan(matrices, per_call, m, n, k, (of_a, of_b), afterwards)
