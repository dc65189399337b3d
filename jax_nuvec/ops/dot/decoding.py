"""Has a product's kernel decode its quantised weights, where that beats writing them out first."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jax_nuvec.gemm.cost import estimate
from jax_nuvec.gemm.matrix import Matrix, Packed
from jax_nuvec.gemm.planner import Constraints, best_plan
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.jaxprs.views import shape_of
from jax_nuvec.ops.base.lowering import Call, Lowering, NoKernel
from jax_nuvec.ops.base.packed import Stored, stored_behind
from jax_nuvec.ops.base.records import Record
from jax_nuvec.runtime.device import Device


def _is_whole(matrix: Matrix, shape: Sequence[int]) -> bool:
    """Whether it is the matrices of an array of this shape, [..., N, K], summed along K."""
    n, k = shape[-2:]
    is_in_order = matrix.row_stride in (0, k) and matrix.column_stride == (k > 1)
    are_apart = all(x % (n * k) == 0 for x in matrix.batch_strides)
    return (matrix.rows, matrix.columns) == (n, k) and is_in_order and are_apart


def _microseconds(problem: Problem, device: Device, constraints: Constraints) -> float:
    plan = best_plan(problem, device, constraints)
    return estimate(plan, device) if plan else np.inf


def _in_plainer_kernels(problem: Problem, device: Device, constraints: Constraints) -> float:
    """One for each weight, after a pass that gathers the rows."""
    groups = problem.groups and problem.groups._replace(gathers=False)
    plainer = replace(problem, gate=None, groups=groups)
    gathering = problem.gathers * device.rates.passes.repack_us
    return gathering + len(problem.weights) * _microseconds(plainer, device, constraints)


class Decoding(NamedTuple):
    problem: Problem
    weights: Sequence[Stored]

    @classmethod
    def of(
        cls, problem: Problem, sources: Sequence[Any], device: Device, constraints: Constraints
    ) -> Self | None:
        """`sources` are the buffers' values. Raises `NoKernel` if plainer products would gain."""
        own = [sources[x.buffer] for x in problem.weights]
        weights = [x for x in map(stored_behind, own) if x]
        if len(weights) < len(own) or problem.second or problem.reductions:
            return None
        is_free = not (constraints.is_forced or constraints.batch_invariant)
        if not (is_free and _is_whole(problem.b, shape_of(own[0]))) or problem.is_ragged_in_k:
            return None
        b, *gate = (
            replace(x, packed=Packed(y.packing))
            for x, y in zip(problem.weights, weights, strict=True)
        )
        decoded = replace(problem, b=b, gate=gate[0] if gate else None).numbered()
        is_alike = len({x.packing for x in weights}) == 1
        whole = _microseconds(decoded, device, constraints) if is_alike else np.inf
        rates = device.rates.passes
        moved = problem.bytes_of(problem.b) + problem.bytes_of(b)
        first = len(weights) * (rates.repack_us + moved / rates.repack_bytes_per_us)
        first += min(f(problem, device, constraints) for f in (_microseconds, _in_plainer_kernels))
        if _in_plainer_kernels(decoded, device, constraints) < min(whole, first):
            raise NoKernel("plainer kernels are expected to be faster")
        return cls(decoded, weights) if whole < first else None

    def call(
        self,
        lowering: Lowering[Any],
        record: Record,
        run: Callable[..., Any],
        sources: Sequence[Any],
    ) -> Call:
        """`run` takes the problem's buffers, of which the scales and zero points come last."""
        assert self.problem.b.packed
        count = self.problem.b.packed.buffer
        pairs = list(zip(sources, (x.dtype for x in lowering.ctx.avals_in), strict=True))[:count]
        for matrix, weight in zip(self.problem.weights, self.weights, strict=True):
            stored = [(x, np.dtype(f"uint{x.type.element_type.width}")) for x in weight.values]
            pairs[matrix.buffer] = stored[0]
            pairs += stored[1:]
        # A marker for `explain` must not read the dequantised weight either.
        avals = [jax.core.ShapedArray(shape_of(x), dtype) for x, dtype in pairs]
        lowering.ctx = lowering.ctx.replace(avals_in=avals)
        lowering.operands = tuple(x for x, _ in pairs)
        return lowering.call(replace(record, _task=None), run, lowering.operands)
