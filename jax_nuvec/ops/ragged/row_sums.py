"""Outputs of a ragged M's epilogue that are summed along each row."""

from collections.abc import Sequence
from dataclasses import replace

import jax

from jax_nuvec.gemm.matrix import ceil_div
from jax_nuvec.gemm.plan import Plan
from jax_nuvec.gemm.problem import Problem, Reduction
from jax_nuvec.ops.dot import lowering as dense
from jax_nuvec.ops.ragged.problems import row_sums_matrix
from jax_nuvec.runtime.device import Device


def with_row_sums(problem: Problem, count: int) -> Problem:
    """Sums its last `count` outputs instead of storing them. It must be numbered afterwards."""
    stored = len(problem.outputs) - count
    spans = row_sums_matrix(problem.m, ceil_div(problem.n, problem.span))
    reductions = tuple(Reduction(spans, x.expression) for x in problem.outputs[stored:])
    return replace(problem, outputs=problem.outputs[:stored], reductions=reductions)


def run_with_row_sums(
    plan: Plan, device: Device, operands: Sequence[jax.Array], likes: Sequence[jax.ShapeDtypeStruct]
) -> list[jax.Array]:
    """`likes` are the other results. The kernel sums each span, and XLA adds a row's spans."""
    matrices = (x.matrix for x in plan.problem.reductions)
    spans = [jax.ShapeDtypeStruct((x.columns, x.rows), "f4") for x in matrices]
    sums = slice(stored := len(plan.problem.outputs), stored + len(spans))
    written = dense.run_plan(plan, device, operands, [*likes[:stored], *spans, *likes[stored:]])
    written[sums] = [x.sum(0) for x in written[sums]]
    return written
