"""Lowers an FP8 product to cuBLASLt or our own kernel, or else widened to a dense product."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.epilogue.translation import Translation
from jax_nuvec.gemm.backends.cublaslt import (
    Granularity,
    ScaledPlan,
    plan_scaled_product,
    why_too_large,
)
from jax_nuvec.gemm.matrix import round_up
from jax_nuvec.jaxprs.views import dense_strides
from jax_nuvec.ops.base.contraction import Contraction
from jax_nuvec.ops.base.lowering import Call, NoKernel
from jax_nuvec.ops.base.records import Record
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.dot import absorption
from jax_nuvec.ops.dot.padding import padded
from jax_nuvec.ops.dot.primitive import multiply
from jax_nuvec.ops.dot.reference import Product
from jax_nuvec.ops.fp8 import own_kernel
from jax_nuvec.ops.fp8.base import Fp8Lowering
from jax_nuvec.ops.fp8.scaled.reference import (
    ScaledProduct,
    finished,
    reference,
    scaled_and_finished,
    weighted,
    widened,
)
from jax_nuvec.ops.fp8.scaled.sharding import ShardedScaledProduct
from jax_nuvec.ops.fp8.scales import E5M2, repeated
from jax_nuvec.ops.fp8.stacks import as_stacks
from jax_nuvec.ops.sharding import automatic_mesh
from jax_nuvec.runtime import custom_call
from jax_nuvec.runtime.program import (
    Address,
    DataType,
    Multiply,
    Program,
    ScaledProblem,
    ScaleMode,
    Stack,
)

# What NVIDIA advises for Hopper, and room to align it.
_WORKSPACE_ALIGNMENT = 256
_WORKSPACE_BYTES = (32 << 20) + _WORKSPACE_ALIGNMENT
# Every pointer is aligned to 16 bytes.
_ALIGNED_SCALES = 4
# A shorter product is mostly its launch, and cuBLASLt's kernel needs no compiling.
_LEVEL_UP_TO_US = 10
# Up to here memory is the limit, and cuBLASLt's plainest kernel reads it faster.
_FEW_ROWS = 128
_STACKS = Contraction((0, 1, 3), (0, 2, 3), (0, 1, 2))
_EXACT = lax.Precision.HIGHEST, lax.Precision.HIGHEST


def _laid_out(
    scale: jax.Array, granularity: Granularity, values: jax.Array, padded_rows: int
) -> jax.Array:
    count, (_, rows, k) = len(scale), values.shape
    if not granularity.spans_rows:
        scale = repeated(scale, -2, rows)
    scale = jnp.broadcast_to(scale, (count, *granularity.scale_shape(rows, k)))
    if not granularity.spans_rows:
        return padded(scale.mT, padded_rows)
    if granularity is Granularity.TENSOR and count == 1:
        return scale
    return padded(scale, round_up(scale.shape[-1], _ALIGNED_SCALES))


def _addend_buffers(
    plan: ScaledPlan, product: ScaledProduct, m: int, c: jax.Array, beta: jax.Array | None = None
) -> tuple[dict[str, jax.Array], float]:
    """The buffers and the beta to pass. cuBLASLt wants c in the type that it writes."""
    buffers, static_beta = {}, product.beta
    if beta is not None and beta.size > 1:
        c, beta = weighted(product, c, beta), None
    if c.dtype != product.dtype:
        c = c.astype(jnp.float32)
    if beta is not None:
        factors = jnp.stack([jnp.full_like(beta, product.alpha), beta], axis=1)
        buffers["factors"] = padded(factors.reshape(1, 2, 1), _ALIGNED_SCALES)
    elif c.shape[:2] == (1, 1) and c.dtype.itemsize == 2 and static_beta == 1:
        return {"bias": padded(c, plan.n)}, 0.0
    buffers["c"] = padded(jnp.broadcast_to(c, (len(c), m, c.shape[-1])), plan.m, plan.n)
    return buffers, static_beta


def _workspace_bytes(options: Options) -> int:
    """The default limit is above what cuBLASLt needs on any card."""
    limit = _WORKSPACE_BYTES if options.max_workspace_bytes is None else options.max_workspace_bytes
    return min(limit, _WORKSPACE_BYTES) if limit > _WORKSPACE_ALIGNMENT else 0


def run_step(step: Multiply, buffers: Sequence[jax.Array], result: jax.ShapeDtypeStruct) -> Any:
    program = Program((step,), step.workspace_bytes if step.workspace.buffer > len(buffers) else 0)
    return custom_call.run_program(custom_call.SCALED_PRODUCT_TARGET, program, buffers, result)


def _call(
    plan: ScaledPlan,
    product: ScaledProduct,
    buffers: Mapping[str, jax.Array],
    dtype: np.dtype,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> jax.Array:
    result = jax.ShapeDtypeStruct((plan.matrices, plan.m, plan.n), dtype)
    arrays: dict[str, Any] = {**buffers, "result": result}
    stacks = {
        name: Stack(Address(index), dense_strides(x.shape)[0] * x.dtype.itemsize)
        for index, (name, x) in enumerate(arrays.items())
    }
    a_type, b_type, result_type = (DataType[arrays[x].dtype.name] for x in ("a", "b", "result"))
    a_mode, b_mode = (
        ScaleMode.TENSOR if plan.scales_afterwards else ScaleMode[x.name]
        for x in plan.granularities
    )
    # Block scales are applied between partial sums, which fast accumulation does away with.
    is_fast = product.fast_accumulate and plan.granularities[0].spans_k
    problem = ScaledProblem(
        *(plan.m, plan.n, plan.k, a_type, b_type, result_type, a_mode, b_mode),
        *(is_fast, product.options.batch_invariant),
    )
    size = _workspace_bytes(product.options)
    # A step always names a workspace. Aligning one this small leaves cuBLASLt none of it.
    workspace = (Address(len(arrays)), size) if size else (Address(0), _WORKSPACE_ALIGNMENT)
    step = Multiply(problem, plan.matrices, plan.matrices_per_call, stacks, alpha, beta, *workspace)
    return run_step(step, list(buffers.values()), result)


def _multiply_stacks(plan: ScaledPlan, product: ScaledProduct, *stacks: jax.Array) -> jax.Array:
    a, b, a_scale, b_scale, *addend = stacks
    m, n = a.shape[1], b.shape[1]
    buffers = {"a": padded(a, plan.m, plan.k), "b": padded(b, plan.n, plan.k)}
    if plan.scales_afterwards:
        accumulators = _call(plan, product, buffers, np.dtype(np.float32))[:, :m, :n]
        return scaled_and_finished(accumulators, a_scale, b_scale, *addend, product=product)
    buffers["a_scale"] = _laid_out(a_scale, plan.granularities[0], a, plan.m)
    buffers["b_scale"] = _laid_out(b_scale, plan.granularities[1], b, plan.n)
    beta = 0.0
    if addend:
        c = jnp.broadcast_to(addend[0], (*addend[0].shape[:2], n))
        more, beta = _addend_buffers(plan, product, m, c, *addend[1:])
        buffers |= more
    dtype = buffers["c"].dtype if "c" in buffers else product.dtype
    written = _call(plan, product, buffers, dtype, product.alpha, beta)
    return written[:, :m, :n].astype(product.dtype)


def _multiply_widened(product: ScaledProduct, *stacks: jax.Array) -> jax.Array:
    """Each operand has rank 3, and one matrix or all."""
    a, b, finish, inputs = widened(product, *stacks)
    matrices = max(map(len, stacks))
    accumulators = jax.ShapeDtypeStruct((matrices, a.shape[1], b.shape[1]), jnp.float32)
    translation = Translation(jax.make_jaxpr(finish)(accumulators, *inputs))
    outputs = (translation.epilogue.primal,)
    fused = Product(_STACKS, _EXACT, product.dtype, None, product.options, outputs=outputs)
    a, b = (jnp.broadcast_to(x, (matrices, *x.shape[1:])) for x in (a, b))
    return multiply(fused, a, b, *translation.inputs(*inputs))


class ScaledLowering(Fp8Lowering[ScaledProduct]):
    work = "FP8 product"
    reference = reference

    def record(self, **facts: Any) -> Record:
        a, b, *_, result = self.avals
        *batch, m, n = result.shape
        dtype = " and ".join(dict.fromkeys([a.dtype.name, b.dtype.name]))
        facts = {"notes": self._slow_notes, **facts}
        return Record(math.prod(batch), m, n, a.shape[-1], dtype, result.dtype.name, **facts)

    @property
    def _slow_notes(self) -> tuple[str, ...]:
        """The notes for a call that cannot accumulate fast."""
        return ("fast_accumulate is not honoured",) if self.how.fast_accumulate else ()

    def _call_on_stacks(
        self, record: Record | None, multiply: Callable[..., jax.Array], *codes: Any
    ) -> Call:
        shape, count = self.avals[-1].shape, len(self.operands)

        def run(*arrays: jax.Array) -> jax.Array:
            return multiply(*as_stacks(shape, *arrays[:count]), *arrays[count:]).reshape(shape)

        return self.call(record, run, [*self.operands, *codes])

    @functools.cached_property
    def _stacks(self) -> list[Any]:
        *types, result = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.avals)
        return jax.eval_shape(functools.partial(as_stacks, result.shape), *types)

    @functools.cached_property
    def _cublaslt_plan(self) -> ScaledPlan:
        a, b, a_scale, b_scale, *_ = self._stacks
        (_, m, k), n = a.shape, b.shape[1]
        sizes, is_invariant = (
            (self.avals[-1].size // (m * n), m, n, k),
            self.options.batch_invariant,
        )
        if reason := why_too_large(sizes):
            raise NoKernel(reason)
        return plan_scaled_product(
            sizes, a_scale.shape, b_scale.shape, self.device, batch_invariant=is_invariant
        )

    def _by_own_kernel(self) -> Call | None:
        """None where cuBLASLt is as fast."""
        (a, b, *_), plan = self._stacks, self._cublaslt_plan
        is_one_call = plan.matrices <= plan.matrices_per_call and not plan.scales_afterwards
        is_unpadded = (plan.m, plan.n) == (a.shape[1], b.shape[1])
        suits_cublaslt = is_one_call and is_unpadded and not a.dtype == b.dtype == E5M2
        stored = own_kernel.codes_behind(self.operands[1:2], [b])
        suits_cublaslt &= not stored
        granularity = plan.granularities[0]
        has_faster_loop = self.how.fast_accumulate or not granularity.spans_k
        has_faster_loop |= granularity is Granularity.TENSOR and min(plan.m, plan.n) <= _FEW_ROWS
        # Under batch_invariant the choice must not depend on M.
        if (suits_cublaslt and has_faster_loop) or self.options.batch_invariant:
            return None
        a_scale, b_scale, *addend = self._stacks[2:]
        like = jax.ShapeDtypeStruct((plan.matrices, a.shape[1], b.shape[1]), jnp.float32)
        finish = functools.partial(finished, product=self.how)
        translation = Translation(jax.make_jaxpr(finish)(like, *addend))
        outputs, inputs = (translation.epilogue,), jax.eval_shape(translation.inputs, *addend)
        problem = own_kernel.problem_of(
            [a, a_scale, b, b_scale],
            inputs,
            outputs,
            self.how.dtype,
            packing=stored[0].packing if stored else None,
        )
        own = own_kernel.plan_for(problem, self.device, self.options)
        if not own or (suits_cublaslt and own.microseconds < _LEVEL_UP_TO_US):
            return None

        def multiply(*stacks: jax.Array) -> jax.Array:
            factors = [stacks[i] for i in (0, 2, 1, 3)]
            end = len(stacks) - len(stored)
            return own.run(factors, translation.inputs(*stacks[4:end]), codes=stacks[end:])[0]

        notes = *automatic_mesh.mesh_notes(self.ctx), *self._slow_notes
        return self._call_on_stacks(
            own.record(self.record(notes=notes), outputs, [a, a_scale, b, b_scale]),
            multiply,
            *(x.values[0] for x in stored),
        )

    def _by_cublaslt(self) -> Call | None:
        """None if it has no such product on this GPU."""
        (a, b, a_scale, b_scale, *addend), plan = self._stacks, self._cublaslt_plan
        has_blocks = max(a_scale.shape[-1], b_scale.shape[-1]) > 1
        lacks_blocks = has_blocks and not self.device.capabilities.has_fp8_row_and_block_scales
        if a.dtype == b.dtype == E5M2 or lacks_blocks:
            return None
        (_, m, k), n = a.shape, b.shape[1]
        calls = math.ceil(plan.matrices / plan.matrices_per_call)
        notes = {
            "XLA pads the operands": (m, n, k) != (plan.m, plan.n, plan.k),
            "XLA applies the scales": plan.scales_afterwards,
            f"{calls} calls": calls > 1,
            **dict.fromkeys(self._slow_notes, has_blocks),
        }
        record = self.record(
            kernel="cublaslt",
            method=" and ".join(map(str, dict.fromkeys(plan.granularities))),
            layout="nt",
            workspace_bytes=_workspace_bytes(self.options),
            epilogue=("add",) if addend and not plan.scales_afterwards else (),
            notes=(*automatic_mesh.mesh_notes(self.ctx), *filter(notes.get, notes)),
        )
        return self._call_on_stacks(record, functools.partial(_multiply_stacks, plan, self.how))

    def _widened(self) -> Call:
        note = "XLA widens the FP8 operands, since cuBLASLt has no such product on this GPU"
        product = replace(self.how, options=self.options.noting(*self._slow_notes, note))
        return self._call_on_stacks(None, functools.partial(_multiply_widened, product))

    def for_cuda(self) -> Any:
        return absorption.placeholder(self) or super().for_cuda()

    def plan(self) -> Call:
        return self._by_own_kernel() or self._by_cublaslt() or self._widened()

    def plan_on_mesh(self) -> Call:
        return automatic_mesh.plan(self, ShardedScaledProduct)
