"""Runs the CUDA lowering on CPU devices, with plain JAX in place of the innermost call.

The stand-in knows only what a kernel knows: flat buffers, and the strides in the plan's problem.
"""

import math
import re
import threading
from dataclasses import replace
from unittest import mock

import cublaslt_model
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.epilogue.evaluation import Epilogue, evaluate
from jax_nuvec.epilogue.expression import cuda_expression
from jax_nuvec.epilogue.formula import IDENTITY, Argument
from jax_nuvec.gemm.backends.cublaslt import Granularity
from jax_nuvec.gemm.matrix import SCALE_BLOCK
from jax_nuvec.gemm.problem import Rest, Symmetry
from jax_nuvec.ops.base.lowering import Lowering
from jax_nuvec.ops.base.precision import FP8_DTYPES, JAX_DTYPES
from jax_nuvec.ops.cross_entropy import label_terms, lax_steps, rescale
from jax_nuvec.ops.cross_entropy.chunks import Rescaling
from jax_nuvec.ops.dequantize import layout
from jax_nuvec.ops.dequantize import lowering as dequantize_lowering
from jax_nuvec.ops.dot import lowering
from jax_nuvec.ops.dot.padding import padded
from jax_nuvec.ops.elementwise import lowering as elementwise_lowering
from jax_nuvec.ops.fp8 import scales as fp8_scales
from jax_nuvec.ops.fp8.quantize import lowering as quantize_lowering
from jax_nuvec.ops.fp8.quantize import reference as quantize_reference
from jax_nuvec.ops.fp8.scaled import lowering as scaled_lowering
from jax_nuvec.ops.gather_sum import lowering as gather_sum_lowering
from jax_nuvec.ops.linalg import lowering as linalg_lowering
from jax_nuvec.ops.linalg.blocks import Substitute
from jax_nuvec.ops.row_sum import lowering as row_sum_lowering

# As a user context it is part of jit's cache key, so the two lowerings never share an executable.
is_enabled = jax.make_user_context(default_value=True)

# By their CUDA text, which test_operations.py checks against JAX.
_formulas = {"sum": IDENTITY, "x0": (Argument(1),)}
# Two threads that lower at once would leave a stand-in behind.
_patching = threading.RLock()


def _offsets(matrix, batch):
    shape = *batch, matrix.rows, matrix.columns
    strides = *matrix.batch_strides, matrix.row_stride, matrix.column_stride
    steps = (s * lax.broadcasted_iota(jnp.int32, shape, axis) for axis, s in enumerate(strides))
    return sum(steps, start=matrix.offset_bytes // matrix.item_bytes)


def _remember(formula, **options):
    text = cuda_expression(formula, **options)
    _formulas[text] = formula
    return text


@jax.numpy_rank_promotion("allow")
def _membership(problem, sizes):
    """For each batch index, whether each place along the ragged axis is in its group."""
    length = problem.m if problem.is_ragged_in_m else problem.k
    offsets = np.tensordot(
        [1, problem.groups.stride][: len(problem.batch)], np.indices(problem.batch), 1
    )
    sizes = jnp.clip(sizes.ravel()[offsets], 0, length)[..., None]
    ends, places = sizes.cumsum(0), jnp.arange(length)
    return (places >= ends - sizes) & (places < ends)


def _as_called(problem):
    """Undoes the embedding of complex matrices in real ones."""
    if not problem.b.embedding:
        return problem
    a, b = (x.as_complex if x.embedding else x for x in (problem.a, problem.b))
    if problem.parts == 1:
        return replace(problem, a=a, b=replace(b, conjugated=not b.conjugated))
    return replace(problem.with_results(lambda x: x.as_complex), a=a, b=b)


def _to_tf32(x):
    if jnp.iscomplexobj(x):
        return lax.complex(_to_tf32(x.real), _to_tf32(x.imag))
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)


def _mirrored(acc, symmetry):
    """So a symmetry that is wrongly claimed gives a wrong result here too."""
    rows, columns = (lax.broadcasted_iota(jnp.int32, acc.shape, acc.ndim - i) for i in (2, 1))
    if symmetry is Symmetry.SYMMETRIC:
        return jnp.where(rows >= columns, acc, acc.mT)
    on_or_above = jnp.where(rows == columns, acc.real.astype(acc.dtype), acc.mT.conj())
    return jnp.where(rows > columns, acc, on_or_above)


def _value_of(expression, **names):
    """For an epilogue that is written in CUDA, and has no formula."""
    functions = {
        "fabsf": jnp.abs,
        "fast_exp": jnp.exp,
        "fmaf": lambda x, y, z: x * y + z,
        "fmaxf": jnp.fmax,
        "tanhf": jnp.tanh,
        "select": jnp.where,
        "__float_as_uint": lambda x: lax.bitcast_convert_type(x, jnp.int32),
    }
    return eval(re.sub(r"(?<=[\d.])f\b", "", expression), functions, names)


def _apply(expression, acc, *inputs):
    if expression in _formulas:
        return Epilogue(_formulas[expression]).apply(acc, *inputs)
    return _value_of(expression, sum=acc, **{f"x{i}": x for i, x in enumerate(inputs)})


def _reducing_epilogue(problem, acc, *inputs):
    """The values of its sinks."""
    columns = lax.broadcasted_iota(jnp.int32, acc.shape, acc.ndim - 1)
    padding = [(0, 0)] * (acc.ndim - 1) + [(0, -problem.n % problem.span)]
    names = {"sum": acc, "column_index": columns}
    names |= {f"x{i}": x for i, x in enumerate(inputs)}
    reduced = []

    def value(expression):
        is_formula = expression in _formulas
        return _apply(expression, acc, *inputs) if is_formula else _value_of(expression, **names)

    for i, (_, expression, is_maximum) in enumerate(problem.reductions):
        identity, reduce = (-math.inf, jnp.max) if is_maximum else (0, jnp.sum)
        values = jnp.pad(value(expression), padding, constant_values=identity)
        reduced.append(reduce(values.reshape(*acc.shape[:-1], -1, problem.span), -1))
        names[f"r{i}"] = reduced[-1].repeat(problem.span, -1)[..., : problem.n]
    return [*(value(x.expression) for x in problem.outputs), *reduced]


def _quantized(array, value):
    """Each matrix that the sink writes, with its values."""
    value = lax.optimization_barrier(value.astype(JAX_DTYPES[array.rounded_to]))
    for matrix, x in (array.straight, value), (array.transposed, value.mT):
        if matrix:
            x = padded(x, matrix.columns) if matrix.scales else x
            largest = fp8_scales.largest_magnitudes(x, Granularity.STRIP, 0)
        if matrix and matrix.scales:
            scale = fp8_scales.fitted_scale(largest, FP8_DTYPES[matrix.dtype])
            yield matrix, fp8_scales.quantized(x, scale, FP8_DTYPES[matrix.dtype]).astype("f4")
            yield matrix.scales.matrix, scale
        elif matrix:
            yield matrix, lax.bitcast_convert_type(largest, jnp.float32)


def _dequantized(matrix, operands):
    packing, first = matrix.packed
    codes, others = operands[matrix.buffer], operands[first : first + 1 + packing.has_zero_points]
    if matrix.needs_decoding:
        values = layout.dequantized(packing, codes, *others)
    else:
        values = layout.code_values(layout.unpack_codes(codes, packing.codes), packing.codes)
    return values[..., : matrix.columns, : matrix.rows].mT


def run_dequantize(how, device, stored, like):
    """One call, as the kernel's is, so that a product finds its operands."""
    return jax.jit(lambda *x: dequantize_lowering.reference(*x, how=how))(*stored)


def run_plan(plan, device, operands, result):
    """A read out of bounds, or an element left unwritten, shows as NaN."""
    problem, (likes, structure) = _as_called(plan.problem), jax.tree.flatten(result)
    in_group = problem.groups and _membership(problem, operands[problem.groups.buffer])

    def read(matrix):
        buffer = operands[matrix.buffer].ravel()
        if problem.gathers and matrix is problem.a:
            buffer = operands[matrix.buffer][operands[problem.groups.buffer + 1].ravel()].ravel()
        if matrix.packed:
            buffer = _dequantized(matrix, operands).ravel()
        assert matrix.packed or buffer.dtype == (JAX_DTYPES | FP8_DTYPES)[matrix.dtype]
        buffer = buffer if matrix.is_complex else buffer.astype(jnp.float32)
        values = buffer.at[_offsets(matrix, problem.batch)].get(mode="fill", fill_value=math.nan)
        values = values.conj() if matrix.conjugated else values
        if matrix.scales:
            rows, columns = np.indices((matrix.rows, matrix.columns))
            scales = read(matrix.scales.matrix)
            places = (rows // matrix.scales.rows, columns // SCALE_BLOCK)
            values *= scales.at[..., *places].get(mode="clip")
        return values

    def multiply(b, a=problem.a):
        a, b = read(a), read(b)
        if problem.is_ragged_in_k:
            a, b = (jnp.where(in_group[..., None, :], x, 0) for x in (a, b))
        if plan.choice.method.name == "tf32":
            a, b = map(_to_tf32, (a, b))
        with jax.numpy_dtype_promotion("standard"):
            acc = jnp.einsum("...mk,...nk->...mn", a, b, precision=lax.Precision.HIGHEST)
        acc = acc if problem.result.is_complex else acc.real
        acc = jnp.where(in_group[..., None], acc, 0) if problem.is_ragged_in_m else acc
        return _mirrored(acc, problem.symmetry) if problem.symmetry else acc

    def of_own_groups(values):
        if not problem.is_ragged_in_m:
            return values
        rest = {Rest.ZERO: 0, Rest.SKIPPED: math.nan}.get(problem.groups.rest, values[-1])
        grouped = jnp.where(in_group[..., None], values, 0).sum(0)
        return jnp.where(in_group.any(0)[..., None], grouped, rest)

    def write(blank, matrix, values):
        offsets = _offsets(matrix, problem.batch)[..., : values.shape[-2], : values.shape[-1]]
        return blank.at[offsets[0] if problem.is_ragged_in_m else offsets].set(values)

    arguments = [*map(multiply, problem.weights), *map(read, problem.inputs)]
    if problem.second:
        arguments[0] += multiply(*problem.second[::-1])
    # Padding may count among a matrix's columns.
    acc, *others = (x[..., : problem.m, : problem.n] for x in arguments)
    if problem.reductions:
        values = _reducing_epilogue(problem, acc, *others)
    else:
        values = [_apply(x.expression, acc, *others) for x in problem.outputs]
    written = [
        jnp.full(x.size, math.nan, "c8" if problem.result.is_complex else "f4") for x in likes
    ]
    sunk = [(x.matrix, of_own_groups(y)) for x, y in zip(problem.sinks, values, strict=False)]
    for array in problem.quantized:
        sunk += _quantized(array, of_own_groups(_apply(array.expression, acc, *others)))
    places = [x.buffer - len(operands) for x, _ in sunk]
    # The halves of a pair share a buffer.
    assert list(dict.fromkeys(places)) == list(range(len(likes)))
    assert problem.workspace_buffer == len(operands) + len(likes)
    for place, (matrix, value) in zip(places, sunk, strict=True):
        assert likes[place].dtype == (JAX_DTYPES | FP8_DTYPES)[matrix.dtype]
        written[place] = write(written[place], matrix, value)
    return structure.unflatten(
        x.reshape(like.shape).astype(like.dtype) for x, like in zip(written, likes, strict=True)
    )


def run_elementwise(plan, formulas, device, operands, results):
    def read(buffer, array):
        axes = enumerate(array.strides[::-1])
        offsets = sum(s * lax.broadcasted_iota(jnp.int32, plan.shape[::-1], i) for i, s in axes)
        return buffer.ravel().at[offsets].get(mode="fill", fill_value=math.nan)

    inputs = list(map(read, operands, plan.inputs))
    return [
        evaluate(formula, jnp.float32(0), *inputs).reshape(like.shape).astype(like.dtype)
        for formula, like in zip(formulas, results, strict=True)
    ]


def run_row_sum(passes, device, x, result):
    sums = x.reshape(passes[0].rows, passes[0].length).astype(jnp.float32).sum(-1)
    return sums.reshape(result.shape).astype(result.dtype)


def run_gather_sum(device, operands):
    return gather_sum_lowering.reference(*operands)


def run_system(system, steps, device, operands, like):
    def read(matrix):
        buffer = operands[matrix.buffer].ravel()
        values = buffer.at[_offsets(matrix, batch)].get(mode="fill", fill_value=math.nan)
        return values.conj() if matrix.conjugated else values

    batch = (system.matrices,)
    if system.is_cholesky:
        values = lax.linalg.cholesky(read(system.given), symmetrize_input=False)
    elif not any(isinstance(x, Substitute) for x in steps):
        values = jnp.matmul(read(system.given), read(system.triangle).mT, precision="highest")
    else:
        how = {"lower": system.is_lower, "unit_diagonal": system.has_unit_diagonal}
        a, b = read(system.triangle), read(system.given)
        values = lax.linalg.triangular_solve(a, b, transpose_a=True, **how)
    blank = jnp.full(like.size, math.nan, like.dtype)
    return blank.at[_offsets(system.result, batch)].set(values).reshape(like.shape)


def run_rescale(head, device, operands):
    exponentials, references, largest, factor, *rest, skips = operands
    how = Rescaling(jnp.where(skips, 0, largest), jnp.where(skips, 1, factor), *rest)
    of_columns = jnp.where(skips[:, None], 0, references.T).repeat(head.span, 1)
    gradient = lax_steps.rescaled(
        exponentials[:, : head.classes], of_columns[:, : head.classes], how
    )
    return exponentials.at[:, : head.classes].set(gradient.astype(exponentials.dtype))


def run_correction(device, operands):
    total, x, labels, tokens, *terms, scale = operands
    x, (factors, at_label, stored) = x[tokens].astype("f4"), (y[tokens, None] for y in terms)
    lost = at_label * x - stored * lax.reduce_precision(x * factors, 8, 7)
    return total.at[labels].add(scale * lost, mode="drop", wrap_negative_indices=False)


def run_quantize(plan, device, operands, dtype):
    x, *maxima = operands
    if plan.gathers:
        x = x.at[:, maxima.pop()].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    assert plan.granularity.spans_k or not maxima
    assert x.shape == (plan.matrices, plan.rows, plan.columns)
    how = quantize_reference.Quantization(
        plan.granularity, dtype, None, plan.copies, separate_axes=1
    )
    groups = x.reshape(-1, plan.matrices_per_scale, *x.shape[1:])
    results = quantize_reference.reference(groups, *(y[:, None, :, None] for y in maxima), how=how)
    for i, transposed in enumerate(plan.copies):
        values, scales = results[2 * i : 2 * i + 2]
        scales = scales.mT if plan.granularity is Granularity.STRIP else scales
        values = padded(values, plan.values_shape(transposed)[-1])
        results[2 * i] = values.reshape(plan.values_shape(transposed))
        results[2 * i + 1] = scales.reshape(plan.scales_shape(transposed))
    return results


def install():
    lower_as_usual = Lowering.for_platforms

    def lower(self, on_any_platform):
        if not is_enabled.value or tuple(self.ctx.module_context.platforms) != ("cpu",):
            return lower_as_usual(self, on_any_platform)
        with (
            _patching,
            mock.patch.object(lowering, "run_plan", run_plan),
            mock.patch.object(elementwise_lowering, "run_plan", run_elementwise),
            mock.patch.object(row_sum_lowering, "run_plan", run_row_sum),
            mock.patch.object(gather_sum_lowering, "run_plan", run_gather_sum),
            mock.patch.object(linalg_lowering, "run_steps", run_system),
            mock.patch.object(rescale, "run_rescale", run_rescale),
            mock.patch.object(label_terms, "run_correction", run_correction),
            mock.patch.object(quantize_lowering, "run_plan", run_quantize),
            mock.patch.object(dequantize_lowering, "run_plan", run_dequantize),
            mock.patch.object(scaled_lowering, "run_step", cublaslt_model.run_step),
        ):
            return self.for_cuda()

    Lowering.for_platforms, lowering.cuda_expression = lower, _remember
