"""Two weights, or two results, that are the halves of one array.

Their problem is planned, and tuned, as that of two dense arrays. Then the plan is moved in place.
"""

from collections.abc import Sequence
from dataclasses import replace

from jax_nuvec.gemm.backends import BACKENDS
from jax_nuvec.gemm.matrix import TMA_ALIGNMENT, Matrix
from jax_nuvec.gemm.plan import Plan
from jax_nuvec.gemm.planner import build_plan
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.jaxprs.views import View
from jax_nuvec.ops.base.lowering import NoKernel
from jax_nuvec.ops.base.records import Task
from jax_nuvec.ops.dot.folding import Folding
from jax_nuvec.ops.dot.reference import Product

_NOT_IN_PLACE = "its halves cannot be read or written in place"


def as_dense_half(view: View, axis: int) -> View:
    """The strides that one half would have alone."""
    apart, others = view.strides[axis], view.strides[:axis] + view.strides[axis + 1 :]
    return view._replace(strides=tuple(x // 2 if x > apart else x for x in others))


def _halves(dense: Matrix, batch: tuple[int, ...], apart: int) -> tuple[Matrix, Matrix]:
    """`apart` counts the elements from the start of one to the start of the other."""
    strides = dense.row_stride, dense.column_stride, *dense.batch_strides
    axes = zip(strides, (dense.rows, dense.columns, *batch), strict=True)
    is_aligned = apart > 1 and apart * dense.item_bytes % TMA_ALIGNMENT == 0
    if not is_aligned or any(stride < apart < stride * size for stride, size in axes):
        raise NoKernel(_NOT_IN_PLACE)
    row, column, *outer = (2 * x if x >= apart else x for x in strides)
    first = replace(dense, row_stride=row, column_stride=column, batch_strides=tuple(outer))
    return first, replace(first, offset_bytes=apart * dense.item_bytes)


def with_paired_weights(problem: Problem, apart: int) -> Problem:
    assert problem.gate
    b, gate = _halves(problem.b, problem.batch, apart)
    return replace(problem, b=b, gate=replace(gate, buffer=problem.gate.buffer))


def with_paired_results(problem: Problem, apart: int) -> Problem:
    others = (replace(x, buffer=x.buffer - 1) for x in problem.results[2:])
    matrices = *_halves(problem.result, problem.batch, apart), *others
    outputs = (x._replace(matrix=y) for x, y in zip(problem.outputs, matrices, strict=True))
    return replace(problem, outputs=tuple(outputs))


def in_place(
    product: Product, task: Task, plan: Plan, folding: Folding, b: View, shape: Sequence[int]
) -> Plan:
    """`shape` is that of one output."""
    problem = task.problem
    if product.pair_axis is not None:
        apart = 0 if folding.b.copy else b.strides[product.pair_axis]
        problem = with_paired_weights(problem, apart)
    if product.stacks_pair:
        problem = with_paired_results(problem, 0 if folding.result.copy else shape[-1])
    built = build_plan(plan.choice, problem, task.device)
    if not built or plan.first_slab or not BACKENDS[plan.choice.kernel].takes_unlike_results:
        raise NoKernel(_NOT_IN_PLACE)
    return built
