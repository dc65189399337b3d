"""An FP8 product on our own kernel, of operands that are stacks with one matrix or with all."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_nuvec.epilogue.evaluation import Epilogue
from jax_nuvec.epilogue.translation import Translation
from jax_nuvec.gemm.backends.cublaslt import ALIGNMENT
from jax_nuvec.gemm.planner import Constraints, candidates, choose_plan
from jax_nuvec.gemm.problem import SCALE_BLOCK, Matrix, Output, Problem, Scales, round_up
from jax_nuvec.jaxprs.views import dense_strides
from jax_nuvec.ops.base.precision import KERNEL_DTYPES
from jax_nuvec.ops.base.records import Record
from jax_nuvec.ops.dot import lowering as dense
from jax_nuvec.ops.dot.padding import padded
from jax_nuvec.ops.dot.records import record_of_plan
from jax_nuvec.ops.fp8.scaled.reference import ScaledProduct, finished
from jax_nuvec.ops.fp8.scales import FORMATS
from jax_nuvec.runtime.device import Device


def _matrix(dtype: str, shape: tuple[int, ...]) -> Matrix:
    batch_stride, *strides = dense_strides(shape)
    return Matrix(dtype, shape[1], shape[2], strides[0], strides[1], (batch_stride,))


def _operand(values: Any, scale: Any) -> Matrix:
    """Its scales are stored transposed, as `quantize` writes those of 1×128 blocks."""
    (count, rows, k), (stacked, down, across) = values.shape, scale.shape
    stored = _matrix("f32", (stacked, across, down)).transposed
    matrix = _matrix(FORMATS[values.dtype], (count, rows, round_up(k, ALIGNMENT)))
    return replace(matrix, scales=Scales(stored, 1 if down in (1, rows) else SCALE_BLOCK))


def _problem(product: ScaledProduct, epilogue: Epilogue, *stacks: Any) -> Problem:
    a, b, a_scale, b_scale, *inputs = stacks
    shape = max(x.shape[0] for x in stacks), a.shape[1], b.shape[1]
    result = _matrix(KERNEL_DTYPES[product.dtype.name], shape)
    broadcast = (_matrix(KERNEL_DTYPES[x.dtype.name], x.shape) for x in inputs)
    return Problem(
        shape[:1],
        _operand(a, a_scale),
        _operand(b, b_scale),
        (Output(result, dense.expression_of(epilogue, product.dtype)),),
        inputs=tuple(replace(x, rows=shape[1], columns=shape[2]) for x in broadcast),
    ).numbered()


def planned(
    product: ScaledProduct, device: Device, *stacks: Any
) -> tuple[Record, Callable[..., jax.Array]] | None:
    """From the operands' types, its record and the function of the operands, if it has a plan."""
    a, b, *_ = stacks
    like = jax.ShapeDtypeStruct(
        (max(x.shape[0] for x in stacks), a.shape[1], b.shape[1]), jnp.float32
    )
    finish = functools.partial(finished, product=product)
    translation = Translation(jax.make_jaxpr(finish)(like, *stacks[4:]))
    inputs = jax.eval_shape(translation.inputs, *stacks[4:])
    problem = _problem(product, translation.epilogue, *stacks[:4], *inputs)
    constraints = Constraints(max_workspace_bytes=product.options.max_workspace_bytes)
    if not any(candidates(problem, device, constraints)):
        return None
    plan = choose_plan(problem, device, constraints)

    def run(*arrays: jax.Array) -> jax.Array:
        values, scales = [padded(x, problem.k) for x in arrays[:2]], [x.mT for x in arrays[2:4]]
        buffers = values[0], scales[0], values[1], scales[1], *translation.inputs(*arrays[4:])
        return dense.run_plan(
            plan, device, buffers, jax.ShapeDtypeStruct(like.shape, product.dtype)
        )

    notes = ("XLA pads the operands",) if problem.k != a.shape[2] else ()
    epilogue = translation.epilogue.primitives
    return replace(record_of_plan(problem, plan), notes=notes, epilogue=epilogue), run
