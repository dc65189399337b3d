"""Whether a plan is expected to beat XLA, for a product that the caller wrote with `lax`."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jax_nuvec.gemm.cost import estimate
from jax_nuvec.gemm.matrix import ITEM_BYTES, TMA_ALIGNMENT, Matrix
from jax_nuvec.gemm.plan import Plan
from jax_nuvec.gemm.planner import choose_plan
from jax_nuvec.gemm.problem import Accuracy, Output, Problem
from jax_nuvec.gemm.stacks import flattened, stack_axis
from jax_nuvec.gemm.tiling import WARPGROUP_ROWS
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.rates.data_sheets import DataSheet, data_sheet_of

# Where the two are level XLA keeps a product, since it may fuse its neighbours into it. A pass that
# it makes besides is more certain than a difference between two estimates of a product.
_MARGIN, _MARGIN_OF_PASSES = 1.05, 1.02
# Where our own time is scaled from another card's.
_UNMEASURED_MARGIN = 1.1
# How many 16-bit products take as long as one of f32 on the tensor cores.
_TENSOR_CORE_PRODUCTS = {Accuracy.TF32: 2, Accuracy.TF32X3: 6}
_ACCUMULATORS = "sum", "x0"


class Context(NamedTuple):
    """What surrounds a product in its program."""

    xla_copies: Sequence[Matrix] = ()
    """The arrays that XLA would copy for its own product alone: slices of a stack, or into one."""
    own_copies: Sequence[Matrix] = ()
    """Those that it copies for our kernel."""
    xla_dtype: str = "f32"
    """To which it converts operands of two dtypes."""
    has_fixed_layouts: bool = False
    """Whether its arrays are the program's arguments and results. XLA lays out any others to suit
    its fusions, and our call would pin them, which can cost it a pass over attention's scores.
    """


def _is_by_a_vector(problem: Problem) -> bool:
    """XLA does these without its library or the tensor cores."""
    return min(problem.m, problem.n, problem.k) == 1


def _as_xla_multiplies(problem: Problem, context: Context) -> Problem:
    a, b = problem.a, problem.b
    if problem.is_mixed:
        a, b = (replace(x, dtype=context.xla_dtype) for x in (a, b))
    return Problem(problem.batch, a, b, (Output(problem.result),), problem.accuracy).numbered()


def _flops(bare: Problem) -> int:
    """XLA makes a real operand complex too."""
    terms = bare.matrices * bare.m * bare.n * bare.k
    return (8 if bare.a.is_complex or bare.b.is_complex else 2) * terms


def _roofline_us(bare: Problem, sheet: DataSheet) -> float:
    """No product of XLA's can be faster."""
    tflops = sheet.f16_tflops
    if bare.a.real_dtype == "f32":
        products = _TENSOR_CORE_PRODUCTS.get(bare.accuracy)
        tflops = tflops / products if products else sheet.f32_tflops
    moved = sum(map(bare.bytes_of, (bare.a, bare.b, bare.result)))
    return max(_flops(bare) / tflops / 1e6, moved / sheet.memory_gb_per_s / 1e3)


def _slow_path_us(bare: Problem, device: Device) -> float:
    if _is_by_a_vector(bare):
        return 0
    xla, rate = device.rates.xla, math.inf
    if bare.a.real_dtype == "f32" and bare.accuracy is Accuracy.EXACT:
        rate = xla.true_f32_flop_per_us
    elif min(x.alignment for x in (bare.a, bare.b, bare.result)) < TMA_ALIGNMENT // 2:
        rate = xla.unaligned_flop_per_us
    return max(bare.matrices * xla.us_per_matrix, _flops(bare) / rate)


def _has_one_batch_stride(matrix: Matrix, batch: tuple[int, ...]) -> bool:
    """As XLA's library needs. It transposes an array whose batch axes lie apart, as heads do."""
    axes = sorted((x, size) for x, size in zip(matrix.batch_strides, batch, strict=True) if x)
    return all(x * size == y for (x, size), (y, _) in itertools.pairwise(axes))


def _xla_passes(problem: Problem, context: Context) -> list[int]:
    """The bytes that each pass around XLA's product moves."""
    passes = [2 * problem.bytes_of(x) for x in context.xla_copies]
    accumulators = _ACCUMULATORS[: len(problem.weights)]
    if written := [x.matrix for x in problem.outputs if x.expression not in accumulators]:
        read = [problem.result] * len(accumulators) + list(problem.inputs)
        passes.append(sum(map(problem.bytes_of, read + written)))
    for x in (problem.a, problem.b) if problem.is_mixed else ():
        if x.dtype != context.xla_dtype:
            size = problem.bytes_of(x)
            passes.append(size + size * ITEM_BYTES[context.xla_dtype] // x.item_bytes)
    matrices = problem.a, problem.b, problem.result
    # On batches of thin or unaligned matrices, XLA's product is often well ahead of ours.
    is_level = min(problem.m, problem.n, problem.k) >= WARPGROUP_ROWS
    is_level &= min(x.alignment for x in matrices) >= TMA_ALIGNMENT
    for x in matrices if is_level and context.has_fixed_layouts else ():
        if all(x.batch_strides) and not _has_one_batch_stride(x, problem.batch):
            # Half of a copy, since XLA's own kernels may read it where it lies.
            passes.append(problem.bytes_of(x))
    return passes


def _flattened_us(bare: Problem, device: Device) -> float:
    """XLA transposes thin matrices that share an operand, to multiply them as one. 0 for others."""
    for problem in bare, bare.swapped:
        if (axis := stack_axis(problem)) is None or problem.a.is_complex or problem.b.is_complex:
            continue
        flat, matrices = flattened(problem, axis), (problem.a, problem.result)
        copied = (x for x in matrices if x.batch_strides[axis] != x.rows * x.row_stride)
        # Half of each copy, since it may be part of a neighbour's element-wise pass.
        copies = sum(map(problem.bytes_of, copied)) / device.rates.gpu.memory_bytes_per_us
        product = device.rates.xla.time_share * estimate(choose_plan(flat, device), device)
        return copies + max(product, _slow_path_us(flat, device))
    return 0


def why_no_gain(problem: Problem, plan: Plan, device: Device, context: Context) -> str | None:
    sheet = None if device.rates.xla else data_sheet_of(device.name)
    if not (device.rates.xla or sheet):
        return f"no gain has been measured on the {device.name}"
    is_rounded = (
        problem.wider.real_dtype == "f32" and Accuracy.EXACT not in plan.choice.method.accuracies
    )
    if is_rounded and _is_by_a_vector(problem):
        return "XLA multiplies by a vector in true f32"
    bare, rate = _as_xla_multiplies(problem, context), device.rates.gpu.memory_bytes_per_us
    ours = estimate(plan, device) + sum(2 * problem.bytes_of(x) for x in context.own_copies) / rate
    passes = sum(_xla_passes(problem, context)) / rate
    if sheet:
        least = len(problem.weights) * _roofline_us(bare, sheet)
        gains = least + passes >= _UNMEASURED_MARGIN * ours
    else:
        level = len(problem.weights) * estimate(choose_plan(bare, device), device)
        slow = len(problem.weights) * _slow_path_us(bare, device)
        gains = max(device.rates.xla.time_share * level, slow) >= _MARGIN * ours
        gains |= _flattened_us(bare, device) >= _MARGIN * ours
        gains |= passes > 0 and max(level, slow) + passes >= _MARGIN_OF_PASSES * ours
    return None if gains else "XLA is expected to be as fast"
