"""Lowers a dequantisation to kernels/impls/dequantize.cu, or to lax."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from jax_nuvec.gemm.arguments import packed_weights
from jax_nuvec.gemm.packing import BLOCK_DEPTH, COLUMN_GRANULE
from jax_nuvec.gemm.problem import Matrix, Packed
from jax_nuvec.ops.base import packed
from jax_nuvec.ops.base.lowering import Call, Lowering, NoKernel, why_no_dtype
from jax_nuvec.ops.base.precision import KERNEL_DTYPES
from jax_nuvec.ops.base.records import Record
from jax_nuvec.ops.dequantize.reference import Dequantization, reference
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

    def plan(self) -> Call:
        like = jax.ShapeDtypeStruct(self.avals[-1].shape, self.how.dtype)
        record = self.record(kernel="dequantize", method=str(self.how.packing))
        call = self.call(record, lambda *x: run_plan(self.how, self.device, x, like), self.operands)
        return Call(record, lambda: packed.marked(call.emit(), self.how.packing))

    def plan_on_mesh(self) -> Call:
        raise NoKernel("it is not divided over a mesh outside shard_map")
