"""Lowers a loss to a loop over chunks, in our kernels or in lax, on one device or many."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_nuvec.jaxprs.views import dense_strides, see_through, shape_of
from jax_nuvec.ops.base.lowering import (
    Call,
    Lowering,
    NoKernel,
    is_partitioned_by_xla,
    why_no_dtype,
)
from jax_nuvec.ops.base.precision import KERNEL_DTYPES, accuracy_of, why_no_accuracy
from jax_nuvec.ops.base.records import Record, is_recording
from jax_nuvec.ops.cross_entropy.chunks import Steps, in_chunks, tokens_per_chunk
from jax_nuvec.ops.cross_entropy.folding import FoldingHead, FoldingSteps, may_fold
from jax_nuvec.ops.cross_entropy.kernel_steps import KernelSteps
from jax_nuvec.ops.cross_entropy.lax_steps import LaxSteps
from jax_nuvec.ops.cross_entropy.problems import Head, span_for
from jax_nuvec.ops.cross_entropy.reference import Loss, Operands, plain
from jax_nuvec.ops.cross_entropy.sharding import ShardedLoss
from jax_nuvec.ops.sharding import automatic_mesh, explicit_mesh
from jax_nuvec.ops.sharding.layouts import MeshAxes
from jax_nuvec.runtime.device import Device


def _kernel_steps(
    loss: Loss, device: Device, w: jax.Array, *, has_several_chunks: bool, **fields: Any
) -> Steps:
    is_transposed = fields["is_transposed"]
    features, classes = w.shape[::-1] if is_transposed else w.shape
    accuracy = accuracy_of(loss.precision, w.dtype)
    assert accuracy is not None
    dtype = KERNEL_DTYPES[w.dtype.name]
    facts = dtype, features, classes, is_transposed, accuracy, span_for(device)
    if may_fold(loss, dtype, has_several_chunks=has_several_chunks):
        return FoldingSteps(loss, head=FoldingHead(*facts), device=device, **fields)
    return KernelSteps(loss, head=Head(*facts), device=device, **fields)


def _on_device(
    loss: Loss,
    device: Device | None,
    is_transposed: bool,
    operands: Operands[jax.Array],
    class_axes: MeshAxes = (),
    notes: Sequence[str] = (),
    shards: int = 1,
) -> list[jax.Array]:
    """Without a device, lax does the work."""
    x, w, labels, weights, scalars = operands
    limit = loss.options.max_workspace_bytes
    token_bytes = sum(w.shape) * w.dtype.itemsize
    limit = device.workspace_limit(limit) if device else limit
    size = tokens_per_chunk(labels.size, x.shape[-1], token_bytes, limit)
    if device:
        fields = {"is_transposed": is_transposed, "notes": notes, "shards": shards}
        steps = _kernel_steps(loss, device, w, has_several_chunks=size < labels.size, **fields)
    else:
        steps = LaxSteps(loss, is_transposed)
    flat = Operands(x.reshape(labels.size, -1), w, labels.ravel(), weights.ravel(), scalars)
    losses, *gradients = in_chunks(steps, flat, size, class_axes)
    if loss.has_gradients[0]:
        gradients[0] = gradients[0].reshape(x.shape)
    if loss.has_gradients[1] and is_transposed:
        gradients[-1] = gradients[-1].T
    return [losses.reshape(labels.shape), *gradients]


class LossLowering(Lowering[Loss]):
    work = "cross-entropy"
    reference = plain

    def record(self, **facts: Any) -> Record:
        """It stands for each of the products, which are equally large."""
        x, w, labels = self.avals[:3]
        (k, n), dtypes = w.shape, (x.dtype.name, self.ctx.avals_out[0].dtype.name)
        repeats = 1 + sum(self.how.has_gradients)
        return Record(1, math.prod(labels.shape), n, k, *dtypes, repeats=repeats, **facts)

    def why_no_kernel(self) -> str | None:
        reason = why_no_dtype(self.avals[:2]) or self.why_no_launch()
        return reason or why_no_accuracy(self.how.precision, self.avals[0].dtype)

    def _sources(self, *, on_explicit_mesh: bool = False) -> tuple[list[Any], bool]:
        """The operands, and whether the array behind w is its transpose, as a tied embedding is."""
        x, w, *rest = self.operands
        shape = self.avals[1].shape[::-1]
        source, strides, _ = see_through(w, on_explicit_mesh=on_explicit_mesh)
        is_transposed = (shape_of(source), strides[::-1]) == (shape, dense_strides(shape))
        return [x, source if is_transposed else w, *rest], is_transposed

    def _alone(self, device: Device | None, notes: Sequence[str] = ()) -> Call:
        sources, is_transposed = self._sources()

        def run(*operands: jax.Array) -> list[jax.Array]:
            return _on_device(self.how, device, is_transposed, Operands(*operands), notes=notes)

        return self.call(None, run, sources)

    def _on_mesh(self, device: Device | None) -> Call:
        mesh = explicit_mesh.if_explicit(self.ctx)
        sources, is_transposed = self._sources(on_explicit_mesh=mesh is not None)
        on_device: Callable[..., Any] = functools.partial(
            _on_device, self.how, device, is_transposed
        )
        sharded = ShardedLoss(self, on_device, is_transposed=is_transposed)
        if mesh is not None:
            pairs = zip(self.avals, sharded.labels, strict=True)
            layout = sharded.layout(mesh.shape, [explicit_mesh.spread_of(*x, mesh) for x in pairs])
            return Call(None, lambda: explicit_mesh.lower(self.ctx, sources, sharded, layout, mesh))
        automatic_mesh.require_support(self.ctx)
        if is_recording():
            return self._alone(device, automatic_mesh.mesh_notes(self.ctx))
        return Call(None, lambda: automatic_mesh.lower(self, sources, sharded))

    def plan(self) -> Call:
        return self._alone(self.device)

    def plan_on_mesh(self) -> Call:
        return self._on_mesh(self.device)

    def in_xla(self, reason: str) -> Any:
        sizes = [size for aval in self.avals for size in aval.shape]
        if is_recording() or any(map(jax.export.is_symbolic_dim, sizes)) or 0 in sizes:
            return super().in_xla(reason)
        try:
            return (self._on_mesh if is_partitioned_by_xla(self.ctx) else self._alone)(None).emit()
        except NoKernel:
            return super().in_xla(reason)
