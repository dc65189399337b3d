"""Lowers a quantisation to our kernel, or to lax."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jax_nuvec.gemm.backends.cublaslt import ALIGNMENT, Granularity
from jax_nuvec.gemm.matrix import round_up
from jax_nuvec.ops.base.lowering import Call
from jax_nuvec.ops.base.precision import KERNEL_DTYPES
from jax_nuvec.ops.base.records import Record, is_recording
from jax_nuvec.ops.dot.padding import padded
from jax_nuvec.ops.fp8.base import Fp8Lowering
from jax_nuvec.ops.fp8.quantize.kernel import QuantizePlan, quantize_program
from jax_nuvec.ops.fp8.quantize.reference import Quantization, reference
from jax_nuvec.ops.fp8.quantize.sharding import ShardedQuantization
from jax_nuvec.ops.fp8.scales import FORMATS
from jax_nuvec.ops.sharding import automatic_mesh
from jax_nuvec.runtime import custom_call, stacking, surroundings
from jax_nuvec.runtime.device import Device


class Handed(NamedTuple):
    """What the epilogue of the product before has written for each copy. See absorption.py.

    That is its values and scales, or else its blocks' maxima if a scale spans K.
    """

    buffers: Sequence[tuple[jax.ShapeDtypeStruct, Any]]


def _stack_shape(shape: Sequence[int], how: Quantization) -> tuple[int, int, int]:
    """Leading axes join the rows where no scale and no transpose keeps them apart."""
    kept = len(shape) - 2
    if True not in how.copies and how.granularity is not Granularity.TILE:
        kept = how.separate_axes if how.granularity is Granularity.TENSOR else 0
    return math.prod(shape[:kept]), math.prod(shape[kept:-1]), shape[-1]


def plan_of(x: Any, how: Quantization) -> QuantizePlan:
    matrices, rows, columns = _stack_shape(x.shape, how)
    is_tensor = how.granularity is Granularity.TENSOR
    return QuantizePlan(
        KERNEL_DTYPES[x.dtype.name],
        FORMATS[how.dtype],
        how.granularity,
        how.copies,
        matrices,
        rows,
        round_up(columns, ALIGNMENT),
        matrices // math.prod(x.shape[: how.separate_axes]) if is_tensor else 1,
    )


def run_plan(
    plan: QuantizePlan, device: Device, operands: Sequence[jax.Array], dtype: np.dtype
) -> list[jax.Array]:
    likes = []
    for transposed in plan.copies:
        likes.append(jax.ShapeDtypeStruct(plan.values_shape(transposed), dtype))
        likes.append(jax.ShapeDtypeStruct(plan.scales_shape(transposed), np.float32))
    program = quantize_program(plan, device)
    return custom_call.run_program(custom_call.QUANTIZE_TARGET, program, operands, likes)


class QuantizeLowering(Fp8Lowering[Quantization]):
    work = "quantisation"
    why_empty = "there is nothing to quantise"
    named_operands = None
    accumulates = False
    reference = reference

    @property
    def x(self) -> Any:
        """The type of what is quantised."""
        return self.avals[0]

    def completed(self, plan: QuantizePlan) -> QuantizePlan:
        """With what the further operands are."""
        return replace(plan, has_maxima=len(self.operands) > 1)

    def record(self, **facts: Any) -> Record:
        *batch, rows, k = (x := self.x).shape
        return Record(math.prod(batch), rows, k, None, x.dtype.name, self.how.dtype.name, **facts)

    def for_cuda(self) -> Any:
        levels = surroundings.levels_of(self.ctx)
        if levels and (handed := levels[0].message):
            return _HandedLowering(self, handed).for_cuda()
        return super().for_cuda()

    def own_notes(self) -> tuple[str, ...]:
        return automatic_mesh.mesh_notes(self.ctx)

    def written(self, plan: QuantizePlan, x: jax.Array, *others: jax.Array) -> list[jax.Array]:
        """The buffers of the plan's call, from the operands."""
        given = list(others)
        for i, transposed in enumerate(plan.copies if plan.has_maxima else ()):
            count, rows, _ = plan.scales_shape(transposed)
            given[i] = padded(given[i].reshape(count, -1), rows)
        whole = padded(x.reshape(plan.matrices, -1, x.shape[-1]), plan.columns)
        return run_plan(plan, self.device, [whole, *given], self.how.dtype)

    def plan(self) -> Call:
        how, stack = self.how, _stack_shape(self.x.shape, self.how)
        plan = self.completed(plan_of(self.x, how))
        self.require_workspace(plan.workspace_bytes)
        notes = self.own_notes()
        if stack[2] != plan.columns:
            notes += ("XLA pads x",)
        notes += ("gathers its rows",) * plan.gathers
        if any(how.copies):
            notes += ("writes the transpose" if all(how.copies) else "writes the transpose too",)
        facts = {"kernel": "quantize", "method": str(how.granularity), "notes": notes}
        record = self.record(workspace_bytes=plan.workspace_bytes, **facts)

        def run(*operands: jax.Array) -> list[jax.Array]:
            written, results = self.written(plan, *operands), []
            for transposed, values, scale in zip(
                how.copies, written[::2], written[1::2], strict=True
            ):
                rows, k = stack[:0:-1] if transposed else stack[1:]
                # The product's lowering transposes these scales back, and XLA drops both steps.
                scale = scale.mT if how.granularity is Granularity.STRIP else scale
                results += [
                    values[:, :rows, :k],
                    scale[:, : how.granularity.scale_shape(rows, k)[0]],
                ]
            return [
                x.reshape(like.shape) for x, like in zip(results, self.ctx.avals_out, strict=True)
            ]

        return self.call(record, run, self.operands)

    def plan_on_mesh(self) -> Call:
        call = automatic_mesh.plan(self, ShardedQuantization)
        self.plan()  # Raises if the whole array's workspace is over the limit.
        return call


class _HandedLowering(QuantizeLowering):
    def __init__(self, own: QuantizeLowering, handed: Handed) -> None:
        ctx = own.ctx.replace(avals_in=[*own.ctx.avals_in, *(x for x, _ in handed.buffers)])
        super().__init__(ctx, *own.operands, *(x for _, x in handed.buffers), **own.params)

    def for_cuda(self) -> Any:
        call = self.plan()
        return self.marker(call.record) if call.record and is_recording() else call.emit()

    def completed(self, plan: QuantizePlan) -> QuantizePlan:
        return replace(plan, has_maxima=plan.granularity.spans_k)

    def own_notes(self) -> tuple[str, ...]:
        verb = "measured" if self.how.granularity.spans_k else "written"
        return (f"{verb} by the epilogue of the product before it",)

    def written(self, plan: QuantizePlan, x: jax.Array, *others: jax.Array) -> list[jax.Array]:
        if not plan.has_maxima:
            return stacking.with_barriers(others)
        bits = [lax.bitcast_convert_type(y, np.uint32) for y in others]
        if plan.granularity is Granularity.TENSOR:
            bits = [y.reshape(plan.matrices // plan.matrices_per_scale, -1) for y in bits]
        return super().written(plan, x, *(y.max(1) for y in bits))
