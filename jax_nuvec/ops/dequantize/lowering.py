"""Lowers a dequantisation to kernels/impls/dequantize.cu, or to lax."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_nuvec.gemm.arguments import packed_weights
from jax_nuvec.gemm.matrix import Matrix, Packed
from jax_nuvec.gemm.packing import BLOCK_DEPTH, COLUMN_GRANULE
from jax_nuvec.ops.base import packed
from jax_nuvec.ops.base.lowering import Call, Lowering, why_no_dtype
from jax_nuvec.ops.base.precision import KERNEL_DTYPES
from jax_nuvec.ops.base.records import Record
from jax_nuvec.ops.dequantize.reference import Dequantization, reference
from jax_nuvec.ops.dequantize.sharding import ShardedDequantization, notes_on_padding
from jax_nuvec.ops.sharding import automatic_mesh, explicit_mesh
from jax_nuvec.runtime import custom_call
from jax_nuvec.runtime.arguments import Members, Pointer
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Address, Program
from jax_nuvec.runtime.source import Component, Grid, Settings, make_launch

_THREADS = 256


def run_plan(how: Dequantization, device: Device, stored: Sequence[jax.Array], like: Any) -> Any:
    (*leading, n, k), dtype = like.shape, KERNEL_DTYPES[how.dtype.name]
    weight = Matrix(dtype, n, k, k, 1, (n * k,), 0, packed=Packed(how.packing, 1))
    members: Members = {"result": Pointer("Result", Address(len(stored))), "n": n, "k": k}
    # Every code is exact in bf16.
    factor = "f16" if dtype == "f16" else "bf16"
    settings: Settings = {"Result": dtype, "Factor": factor, "RUN": math.gcd(k, 8)}
    padded = (n + how.padding[1]) * (k + how.padding[0])
    grid = Grid(math.prod(leading) * padded // (BLOCK_DEPTH * COLUMN_GRANULE), _THREADS)
    name, own = f"nuvec_dequantize_{how.packing.codes}_{dtype}", Component(members, settings)
    launch = make_launch("impls/dequantize.cu", name, device, grid, packed_weights(weight), own)
    return custom_call.run_program(custom_call.QUANTIZE_TARGET, Program((launch,)), stored, like)


def _in_whole_granules(
    how: Dequantization, stored: Sequence[jax.Array]
) -> tuple[Dequantization, Sequence[jax.Array]]:
    """A shard can have any number of columns, and kernels read whole granules of them."""
    columns = stored[1].shape[-1]
    if not (more := -columns % COLUMN_GRANULE):
        return how, stored
    kept = [(0, 0)] * (stored[0].ndim - 1)
    padded = [jnp.pad(x, [*kept, (0, x.shape[-1] // columns * more)]) for x in stored]
    return replace(how, padding=(how.padding[0], how.padding[1] + more)), padded


class DequantizeLowering(Lowering[Dequantization]):
    work = "dequantisation"
    why_empty = "there is nothing to dequantise"
    named_operands = 1
    accumulates = False
    reference = reference

    def record(self, **facts: Any) -> Record:
        *batch, n, k = self.avals[-1].shape
        dtypes = self.how.packing.codes, self.how.dtype.name
        return Record(math.prod(batch), k, n, None, *dtypes, **facts)

    def why_no_kernel(self) -> str | None:
        return why_no_dtype(self.avals[-1:]) or self.why_no_launch()

    def marker(self, record: Record) -> Any:
        results = super().marker(record)
        return packed.marked(results, self.how.packing) if record.reason is None else results

    def _call(self, notes: Sequence[str], emit: Callable[[], Any]) -> Call:
        record = self.record(kernel="dequantize", method=str(self.how.packing), notes=tuple(notes))
        return Call(record, lambda: packed.marked(emit(), self.how.packing))

    def plan(self) -> Call:
        like = jax.ShapeDtypeStruct(self.avals[-1].shape, self.how.dtype)

        def run(*given: jax.Array) -> Any:
            how, stored = _in_whole_granules(self.how, given)
            return run_plan(how, self.device, stored, like)

        notes = packed.notes_on_columns(self.avals[1].shape[-1])
        return self._call(notes, self.call(None, run, self.operands).emit)

    def plan_on_mesh(self) -> Call:
        ctx, sharded = self.ctx, ShardedDequantization(self)
        notes = "the whole shape: each device takes its shard", *notes_on_padding(self.how.padding)
        if (mesh := explicit_mesh.if_explicit(ctx)) is None:
            automatic_mesh.require_support(ctx)
            return self._call(notes, lambda: automatic_mesh.lower(self, self.operands, sharded))
        spread = explicit_mesh.spread_of(self.avals[0], sharded.stored[0], mesh)
        layout = sharded.layout(mesh.shape, [spread])
        return self._call(
            notes, lambda: explicit_mesh.lower(ctx, self.operands, sharded, layout, mesh)
        )
