"""XLA can pad the rows of an unaligned operand as it computes it, which saves repacking it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_nuvec.gemm.backends import BACKENDS
from jax_nuvec.gemm.matrix import Matrix
from jax_nuvec.gemm.passes.repack import Repack
from jax_nuvec.gemm.plan import Plan
from jax_nuvec.gemm.planner import build_plan
from jax_nuvec.jaxprs.views import producer_name, shape_of
from jax_nuvec.runtime.device import Device

# XLA fuses a pad into these, and merges the pads of two products that read one array.
_ELEMENT_WISE = {
    f"stablehlo.{name}"
    for name in (
        *("convert", "add", "subtract", "multiply", "divide", "negate"),
        *("select", "maximum", "minimum", "exponential", "tanh"),
    )
}


def _with_pitch(matrix: Matrix, pitch: int) -> Matrix:
    stored = matrix.as_stored
    row_stride, *batch_strides = (
        stride // stored.columns * pitch for stride in (stored.row_stride, *stored.batch_strides)
    )
    stored = replace(stored, row_stride=row_stride, batch_strides=tuple(batch_strides))
    return stored if matrix.is_row_major else stored.transposed


def plan_for_padded(
    plan: Plan, device: Device, sources: Sequence[Any]
) -> tuple[Plan, dict[int, int]]:
    """Also gives the length that the last axis must have, for each buffer to pad.

    `sources` are the values of the buffers, with None for any that must stay as it is.
    """
    problem, workspace = plan.problem, plan.kernel.workspace
    pitches, aligned = {}, {}
    only_repacks = all(isinstance(step, Repack) for step in workspace.passes_before)
    if (
        plan.first_slab
        or problem.b.embedding
        or not (only_repacks and BACKENDS[plan.choice.kernel].takes_padded_rows)
    ):
        return plan, {}
    for side, given, packed in ("a", problem.a, workspace.a), ("b", problem.b, workspace.b):
        source = sources[given.buffer]
        is_realigned = packed.buffer != given.buffer and packed.is_row_major == given.is_row_major
        if (
            is_realigned
            and source is not None
            and producer_name(source) in _ELEMENT_WISE
            and shape_of(source)[-1:] == (given.as_stored.columns,)
        ):
            pitches[given.buffer] = packed.as_stored.row_stride
            aligned[side] = _with_pitch(given, packed.as_stored.row_stride)
    if not aligned:
        return plan, {}
    problem = replace(problem, a=aligned.get("a", problem.a), b=aligned.get("b", problem.b))
    built = build_plan(plan.choice, problem.swapped if plan.choice.swapped else problem, device)
    return (built, pitches) if built else (plan, {})


def padded(x: jax.Array, *sizes: int) -> jax.Array:
    """With zeros, until its last axes have these sizes."""
    ends = zip(x.shape, (*x.shape[: x.ndim - len(sizes)], *sizes), strict=True)
    return lax.pad(x, np.zeros((), x.dtype), [(0, new - old, 0) for old, new in ends])
