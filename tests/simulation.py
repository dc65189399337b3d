"""Runs the CUDA lowering on CPU devices, with plain JAX in place of the innermost call.

The stand-in knows only what a kernel knows: flat buffers, and the strides in the plan's problem.
"""

import math
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from jax_nuvec.codegen.formula import cuda_expression
from jax_nuvec.planning.problem import Accuracy
from jax_nuvec.primitives import lowering
from jax_nuvec.primitives.epilogue import Epilogue

# As a user context it is part of jit's cache key, so the two lowerings never share an executable.
is_enabled = jax.make_user_context(default_value=True)

_DTYPES = {"f16": jnp.float16, "bf16": jnp.bfloat16, "f32": jnp.float32}
# By their CUDA text, which test_operations.py checks against JAX.
_formulas = {}


def _offsets(matrix, batch):
    shape = *batch, matrix.rows, matrix.columns
    strides = *matrix.batch_strides, matrix.row_stride, matrix.column_stride
    steps = (s * lax.broadcasted_iota(jnp.int32, shape, axis) for axis, s in enumerate(strides))
    return sum(steps, start=matrix.offset_bytes // matrix.item_bytes)


def _remember(formula, **options):
    text = cuda_expression(formula, **options)
    _formulas[text] = formula
    return text


def run_plan(plan, device, operands, result):
    """A read out of bounds, or an element left unwritten, shows as NaN."""
    problem = plan.problem

    def read(matrix):
        buffer = operands[matrix.buffer].ravel()
        assert buffer.dtype == _DTYPES[matrix.dtype]
        values = buffer.at[_offsets(matrix, problem.batch)].get(mode="fill", fill_value=math.nan)
        return values.astype(jnp.float32)

    a, b = read(problem.a), read(problem.b)
    if problem.accuracy is Accuracy.TF32:
        a, b = (lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10) for x in (a, b))
    total = jnp.einsum("...mk,...nk->...mn", a, b, precision=lax.Precision.HIGHEST)
    values = Epilogue(_formulas[problem.epilogue]).apply(total, *map(read, problem.inputs))

    assert problem.result.buffer == len(operands)
    assert result.dtype == _DTYPES[problem.result.dtype]
    blank = jnp.full(result.size, math.nan, jnp.float32)
    written = blank.at[_offsets(problem.result, problem.batch)].set(values)
    return written.reshape(result.shape).astype(result.dtype)


def install():
    lower_elsewhere = lowering.lower_elsewhere

    def lower(ctx, *operands, **params):
        if not is_enabled.value or tuple(ctx.module_context.platforms) != ("cpu",):
            return lower_elsewhere(ctx, *operands, **params)
        with mock.patch.object(lowering, "run_plan", run_plan):
            return lowering.lower_for_cuda(ctx, *operands, **params)

    lowering.lower_elsewhere, lowering.cuda_expression = lower, _remember
