"""A gather-sum, and its lowering to our custom call or to lax."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_nuvec.epilogue.evaluation import widened
from jax_nuvec.gemm.matrix import ceil_div
from jax_nuvec.ops.base.lowering import Call, Lowering, is_partitioned_by_xla, why_no_dtype
from jax_nuvec.ops.base.precision import KERNEL_DTYPES
from jax_nuvec.ops.base.records import Record
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.gather_sum.sharding import ShardedGatherSum
from jax_nuvec.ops.sharding import automatic_mesh
from jax_nuvec.runtime import custom_call
from jax_nuvec.runtime.arguments import Members, Pointer
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Address, Program
from jax_nuvec.runtime.source import Component, Grid, Settings, make_launch

_THREADS, _RUN_BYTES = 256, 16


class GatherSum(NamedTuple):
    """Its operands are the source's rows, and two matrices of indices, in which -1 names no row.

    The first has the source's rows for each of the result's, and the second, for the transpose,
    the result's rows for each of the source's.
    """

    options: Options


def reference(source: jax.Array, indices: jax.Array, *_: Any, **__: Any) -> jax.Array:
    if source.shape[0] == 0:
        return jnp.zeros_like(source, shape=(indices.shape[0], source.shape[1]))
    terms = source.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return terms.astype(widened(source.dtype)).sum(1).astype(source.dtype)


def run_plan(device: Device, operands: Sequence[jax.Array]) -> jax.Array:
    source, indices = operands
    (rows, terms), width, dtype = indices.shape, source.shape[1], KERNEL_DTYPES[source.dtype.name]
    run = math.gcd(width, _RUN_BYTES // source.dtype.itemsize)
    members: Members = {
        "source": Pointer("const Element", Address(0)),
        "indices": Pointer("const int", Address(1)),
        "sums": Pointer("Element", Address(2)),
        "rows": rows,
    }
    settings: Settings = {
        "Element": dtype,
        "TERMS": terms,
        "RUN": run,
        "RUNS": np.int64(width // run),
    }
    grid, own = (
        Grid(ceil_div(rows * width // run, _THREADS), _THREADS),
        Component(members, settings),
    )
    launch = make_launch("impls/gather_sum.cu", f"nuvec_gather_sum_{dtype}", device, grid, own)
    like = jax.ShapeDtypeStruct((rows, width), source.dtype)
    return custom_call.run_program(
        custom_call.GATHER_SUM_TARGET, Program((launch,)), operands, like
    )


class GatherSumLowering(Lowering[GatherSum]):
    work = "gather-sum"
    why_empty = "there is nothing to add"
    reference = reference

    def record(self, **facts: Any) -> Record:
        (rows, width), name = self.avals[-1].shape, self.avals[0].dtype.name
        terms = self.avals[1].shape[1]
        note = "a copy of the rows, in order" if terms == 1 else f"sums {terms} rows for each"
        notes = note, *["every device takes all the rows"] * is_partitioned_by_xla(self.ctx)
        return Record(1, rows, width, None, name, name, notes=notes, **facts)

    def why_no_kernel(self) -> str | None:
        return why_no_dtype(self.avals[:1]) or self.why_no_launch()

    def plan(self) -> Call:
        run = functools.partial(run_plan, self.device)
        return self.call(self.record(kernel="gather_sum"), lambda *x: run(x[:2]), self.operands)

    def plan_on_mesh(self) -> Call:
        return automatic_mesh.plan(self, ShardedGatherSum)
