"""Plans for kernels/impls/elementwise.cu."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_nuvec.gemm.matrix import ITEM_BYTES, SECTOR_BYTES, ceil_div, power_of_two_from
from jax_nuvec.runtime.device import Device

THREADS = 256
_ACCESS_BYTES = 16
_BLOCKS_PER_SM = 8


class Strided(NamedTuple):
    dtype: str
    strides: tuple[int, ...]
    """In elements, over a dense array. 0 along an axis that it is broadcast over."""


class ElementwisePlan(NamedTuple):
    """Axes run fastest first. The results are dense."""

    shape: tuple[int, ...]
    inputs: tuple[Strided, ...]
    results: tuple[str, ...]
    """Their dtypes."""
    run: int
    """Neighbouring elements that a thread stores at once."""
    runs: int
    down_axis: int = 0
    """If not 0, an input is contiguous along this axis, and a thread's runs follow it."""
    threads_across: int = THREADS

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.shape[self.down_axis] if self.down_axis else 1

    @property
    def width(self) -> int:
        return math.prod(self.shape[: self.down_axis])

    @property
    def blocks(self) -> int:
        if not self.down_axis:
            return ceil_div(self.size // self.run, THREADS * self.runs)
        down = ceil_div(self.rows, THREADS // self.threads_across * self.runs)
        across = ceil_div(self.width, self.threads_across * self.run)
        return down * across * math.prod(self.shape[self.down_axis + 1 :])

    def is_dense(self, array: Strided) -> bool:
        return array.strides == tuple(math.prod(self.shape[:i]) for i in range(len(self.shape)))

    def access(self, array: Strided) -> str:
        """One of the kernel's `Access`."""
        if self.is_dense(array):
            return "ALONG_RUNS"
        if not any(array.strides):
            return "SHARED"
        if self.shape[0] % self.run == 0 and array.strides[0] in (0, 1):
            return "ALONG_RUNS" if array.strides[0] else "SHARED"
        is_across = self.down_axis and array.strides[self.down_axis] == 1
        return "ACROSS_RUNS" if is_across and self.rows % self.runs == 0 else "GATHERED"


def _merged(
    shape: Sequence[int], inputs: Sequence[Strided]
) -> tuple[tuple[int, ...], tuple[Strided, ...]]:
    """Fastest axis first, with those joined that continue each other in every input."""
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis in reversed([axis for axis, size in enumerate(shape) if size > 1]):
        strides = [x.strides[axis] for x in inputs]
        if sizes and strides == [sizes[-1] * step for step in steps[-1]]:
            sizes[-1] *= shape[axis]
        else:
            sizes.append(shape[axis])
            steps.append(strides)
    if not sizes:
        sizes, steps = [1], [[1] * len(inputs)]
    columns = zip(inputs, zip(*steps, strict=True), strict=True)
    return tuple(sizes), tuple(x._replace(strides=strides) for x, strides in columns)


def plan_elementwise(
    shape: Sequence[int], inputs: Sequence[Strided], results: Sequence[str], device: Device
) -> ElementwisePlan:
    """`shape` and the strides run slowest first, as JAX's do. The shape is not empty."""
    sizes, merged = _merged(shape, inputs)
    in_runs = [x.dtype for x in merged if 1 in x.strides]
    item_bytes = max(ITEM_BYTES[dtype] for dtype in (*in_runs, *results))
    longest = _ACCESS_BYTES // item_bytes
    transposed = [x for x in merged if x.strides[0] > 1]
    if not transposed:
        run = longest if math.prod(sizes) >= longest else 1
        plan = ElementwisePlan(sizes, merged, tuple(results), run, runs=2)
        is_small = plan.blocks < _BLOCKS_PER_SM * device.multiprocessors
        return plan._replace(runs=1) if is_small else plan
    run = math.gcd(longest, sizes[0])
    plan = ElementwisePlan(
        sizes, merged, tuple(results), run, longest, transposed[0].strides.index(1)
    )
    # Wide enough to fill sectors, and wider where there are too few rows for a block.
    across = max(8, SECTOR_BYTES // (run * item_bytes))
    across = max(across, THREADS // power_of_two_from(ceil_div(plan.rows, longest), 1, THREADS))
    return plan._replace(threads_across=power_of_two_from(plan.width // run, 1, across))
