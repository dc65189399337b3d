"""An FP8 product on our own kernel. Each operand is a stack, with one matrix or with all."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_nuvec.epilogue.evaluation import Epilogue, primitives_of
from jax_nuvec.epilogue.formula import is_heavy
from jax_nuvec.gemm.backends.cublaslt import ALIGNMENT, Granularity
from jax_nuvec.gemm.cost import estimate
from jax_nuvec.gemm.matrix import SCALE_BLOCK, Matrix, Packed, Scales, round_up
from jax_nuvec.gemm.packing import Packing
from jax_nuvec.gemm.plan import Plan
from jax_nuvec.gemm.planner import Constraints, best_plan
from jax_nuvec.gemm.problem import Groups, Output, Problem
from jax_nuvec.jaxprs.views import dense_strides, see_through, shape_of
from jax_nuvec.ops.base.packed import Stored, stored_behind
from jax_nuvec.ops.base.precision import JAX_DTYPES, KERNEL_DTYPES
from jax_nuvec.ops.base.records import Record
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.dot import lowering as dense
from jax_nuvec.ops.dot.padding import padded
from jax_nuvec.ops.dot.records import record_of_plan
from jax_nuvec.ops.fp8.scales import FORMATS
from jax_nuvec.ops.ragged.row_sums import run_with_row_sums, with_row_sums
from jax_nuvec.runtime.device import Device


def _matrix(dtype: str, shape: Sequence[int]) -> Matrix:
    batch_stride, *strides = dense_strides(tuple(shape))
    return Matrix(dtype, shape[1], shape[2], strides[0], strides[1], (batch_stride,))


def _granularity(values: Any, scale: Any) -> Granularity:
    has_rows = scale.shape[1] == values.shape[1] > 1
    if scale.shape[2] > 1:
        return Granularity.STRIP if has_rows else Granularity.TILE
    if scale.shape[1] == 1:
        return Granularity.TENSOR
    return Granularity.ROW if has_rows else Granularity.TILE


def codes_behind(weights: Sequence[Any], stacks: Sequence[Any]) -> list[Stored]:
    """Empty unless each value unpacks a stored weight, whose matrices are those of its stack."""
    found = []
    for value, stack in zip(weights, stacks, strict=True):
        source, strides, _ = see_through(value)
        is_whole = math.prod(shape_of(source)) == stack.size and stack.shape[-1] % ALIGNMENT == 0
        if not (is_whole and strides == dense_strides(shape_of(value))):
            return []
        found.append(stored_behind(source))
    return [x for x in found if x] if all(found) else []


def has_strips_only(factors: Sequence[Any]) -> bool:
    return set(map(_granularity, factors[::2], factors[1::2])) == {Granularity.STRIP}


def _operand(values: Any, scale: Any) -> Matrix:
    """The scales of 1×128 blocks are stored transposed, as `quantize` writes them."""
    (count, rows, k), (stacked, down, across) = values.shape, scale.shape
    granularity, stored = _granularity(values, scale), _matrix("f32", scale.shape)
    if granularity is Granularity.STRIP:
        stored = _matrix("f32", (stacked, across, down)).transposed
    matrix = _matrix(FORMATS[values.dtype], (count, rows, round_up(k, ALIGNMENT)))
    return replace(matrix, scales=Scales(stored, SCALE_BLOCK if granularity.spans_rows else 1))


def problem_of(
    factors: Sequence[Any],
    inputs: Sequence[Any],
    outputs: Sequence[Epilogue],
    dtype: np.dtype,
    groups: Groups | None = None,
    row_sums: int = 0,
    packing: Packing | None = None,
) -> Problem:
    """`factors` are the values and then the scales of a, b and any gate. Groups count matrices."""
    a, b, *gates = map(_operand, factors[::2], factors[1::2])
    b, *gates = (replace(x, packed=packing and Packed(packing)) for x in (b, *gates))
    count = groups.stride if groups else max(x.shape[0] for x in (*factors, *inputs))
    shape = 1 if groups and groups.axis == "m" else count, a.rows, b.rows
    result = _matrix(KERNEL_DTYPES[dtype.name], shape)
    given = (_matrix(KERNEL_DTYPES[x.dtype.name], x.shape) for x in inputs)
    problem = Problem(
        *((count,), a, b),
        tuple(Output(result, dense.expression_of(x, dtype)) for x in outputs),
        inputs=tuple(replace(x, rows=a.rows, columns=b.rows) for x in given),
        gate=gates[0] if gates else None,
        has_heavy_epilogue=any(is_heavy(x.formula) for x in outputs),
    )
    problem = with_row_sums(problem, row_sums)
    return problem.with_groups(groups) if groups else problem.numbered()


class OwnPlan(NamedTuple):
    problem: Problem
    plan: Plan
    device: Device

    def record(self, whole: Record, outputs: Sequence[Epilogue], factors: Sequence[Any]) -> Record:
        """`whole` has the caller's sizes and dtypes, and notes."""
        own = record_of_plan(self.problem, self.plan)
        granularities = dict.fromkeys(map(_granularity, factors[::2], factors[1::2]))
        pads = ("XLA pads the operands",) * (whole.k != self.problem.k)
        in_place = ("reads the stored weight in place",) * bool(self.problem.b.packed)
        return replace(
            own,
            **{name: getattr(whole, name) for name in ("batch", "m", "k", "dtype")},
            method=" and ".join(map(str, granularities)),
            epilogue=primitives_of(*(x.formula for x in outputs)),
            notes=(*whole.notes, *pads, *in_place, *own.notes),
        )

    @property
    def microseconds(self) -> float:
        return estimate(self.plan, self.device)

    def run(
        self,
        factors: Sequence[jax.Array],
        others: Sequence[jax.Array],
        copies: Sequence[Any] = (),
        codes: Sequence[jax.Array] = (),
    ) -> list[jax.Array]:
        """`others` are the epilogue's inputs, and then any group sizes.

        `copies` are the types of the buffers that it quantises into. `codes` are stored weights.
        """
        problem, buffers = self.problem, list[jax.Array]()
        for values, scale in zip(factors[::2], factors[1::2], strict=True):
            is_transposed = _granularity(values, scale) is Granularity.STRIP
            buffers += padded(values, problem.k), scale.mT if is_transposed else scale
        for weight, packed in zip(problem.weights, codes, strict=False):
            buffers[weight.buffer] = packed
        shape = 1 if problem.is_ragged_in_m else problem.matrices, problem.m, problem.n
        likes = [jax.ShapeDtypeStruct(shape, JAX_DTYPES[x.dtype]) for x in problem.results]
        return run_with_row_sums(self.plan, self.device, [*buffers, *others], [*likes, *copies])


def plan_for(problem: Problem, device: Device, options: Options) -> OwnPlan | None:
    # With K whole, every tile sums in the same order.
    split_k = 1 if options.batch_invariant else None
    constraints = Constraints(split_k=split_k, max_workspace_bytes=options.max_workspace_bytes)
    plan = best_plan(problem, device, constraints)
    return OwnPlan(problem, plan, device) if plan else None
