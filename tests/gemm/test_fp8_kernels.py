"""The FP8 main loop, on the GPU or the emulator."""

import itertools
import random
from dataclasses import replace

import jax
import numpy as np
import pytest
from checks import assert_close, widened
from emulation.plugin import runs_kernels, slow_to_emulate
from fp8_checks import FP8_SUM, GRANULARITIES, assert_same_bits, quantized, real, uneven
from problems import (
    DTYPES,
    crowded,
    draw_plan,
    make_problem,
    plan_for,
    run_all,
    run_flat,
    with_groups,
    with_outputs,
)

from jax_nuvec.gemm.matrix import Matrix, Scales
from jax_nuvec.gemm.planner import Constraints
from jax_nuvec.gemm.problem import Accuracy, Quantized
from jax_nuvec.gemm.program import gemm_program
from jax_nuvec.jaxprs.views import dense_strides
from jax_nuvec.ops.base.precision import FP8_DTYPES

pytestmark = runs_kernels


def _stored(rng, matrix, count, granularity):
    """The matrix with scales, and its two buffers."""
    shape = count, matrix.rows, matrix.columns
    values, scale = quantized(uneven(rng, shape), granularity, FP8_DTYPES[matrix.dtype])
    scale = np.array(scale, ndmin=3)
    between, *strides = dense_strides(scale.shape)
    scales = Matrix("f32", *scale.shape[1:], *strides, (between,))
    return replace(matrix, scales=Scales(scales, 128 if granularity == (128, 128) else 1)), [
        values,
        scale,
    ]


def _problem(rng, formats, sizes, granularities, *, count=1, is_gated=False, **more):
    bare = make_problem(formats, *sizes, "nt", batch=(count,), **{"result": "f32", **more})
    sides = [(bare.a, granularities[0]), *[(bare.b, granularities[1])] * (1 + is_gated)]
    matrices, buffers = zip(
        *(_stored(rng, x, x.own_batch(bare.batch)[0], y) for x, y in sides), strict=True
    )
    gate = matrices[2] if is_gated else None
    problem = replace(bare, a=matrices[0], b=matrices[1], gate=gate, accuracy=Accuracy.EXACT)
    return with_outputs(problem, *["sum", "x0"][: 1 + is_gated]), buffers


def _assert_right(problem, plan, device, buffers):
    results = run_all(problem, gemm_program(plan, device), [x for pair in buffers for x in pair])
    a, *weights = (real(*pair) for pair in buffers)
    for result, b in zip(results, weights, strict=True):
        assert_close(result, a @ b.mT, abs(a) @ abs(b).mT, FP8_SUM)


@pytest.mark.parametrize(
    "seed", [x if x % 17 in (0, 6) else pytest.param(x, marks=slow_to_emulate) for x in range(96)]
)
def test_random_plans(h100, rng, seed):
    dice, is_gated = random.Random(seed), seed % 5 == 1
    formats = "*".join(dice.choices(list(FP8_DTYPES), k=2))
    sizes = dice.randint(1, 400), dice.randint(1, 600), 16 * dice.randint(1, 40)
    granularities = GRANULARITIES[seed % 4], GRANULARITIES[seed // 4 % 4]
    more = {"count": dice.choice([1, 3]), "result": dice.choice(["f32", "bf16"])}
    problem, buffers = _problem(rng, formats, sizes, granularities, is_gated=is_gated, **more)
    constraints = Constraints(split_k=None if is_gated else dice.choice([1, 1, 3]))
    plan = draw_plan(dice, problem, crowded(h100), constraints, ("tile", "cluster", "swapped"))
    print(problem, plan.choice)
    _assert_right(problem, plan, crowded(h100), buffers)


@pytest.mark.parametrize(
    "granularities", [("row", "tensor"), ((1, 128), (128, 128)), ((1, 128),) * 2]
)
def test_scales_whose_product_leaves_the_range_of_f32(h100, rng, granularities):
    problem, buffers = _problem(rng, "e5m2*e5m2", (64, 64, 256), granularities)
    plan = plan_for(problem, h100, "wgmma", "fp8", (64, 64, 128))
    for size, exponents in (2.0**13, (-75, -77)), (2.0**-14, (70, 71)), (2.0**13, (120, -125)):
        for pair, exponent in zip(buffers, exponents, strict=True):
            pair[0] = (rng.integers(1, 4, pair[0].shape) * size).astype(pair[0].dtype)
            pair[1] = np.float32(rng.uniform(1, 2, pair[1].shape) * 2.0**exponent)
        _assert_right(problem, plan, h100, buffers)


@pytest.mark.gpu
def test_a_long_sum_of_one_sign_is_promoted(h100, rng):
    problem, buffers = _problem(rng, "e4m3*e4m3", (128, 128, 32768), ("tensor", "tensor"))
    for pair in buffers:
        pair[0] = abs(widened(pair[0])).astype(pair[0].dtype)
    _assert_right(problem, plan_for(problem, h100, "wgmma", "fp8", (128, 128, 128)), h100, buffers)


def test_each_ragged_group_has_its_own_scales(h100, rng):
    dense, buffers = _problem(
        rng, "e4m3*e4m3", (300, 136, 256), ((1, 128), (128, 128)), count=3, shared="a"
    )
    problem, sizes = with_groups(dense, "m"), np.int32([70, 0, 200])
    program = gemm_program(plan_for(problem, h100, "wgmma", "fp8", (128, 128, 128)), h100)
    (result,) = run_all(problem, program, [*buffers[0], *buffers[1], sizes])
    (a,), b = (real(*pair) for pair in buffers)
    own = np.concatenate([b.repeat(sizes, 0), np.zeros((30, 136, 256))])
    assert_close(result[0], np.matvec(own, a), np.matvec(abs(own), abs(a)), FP8_SUM)


def _copy(dtype, count, rows, k):
    """Its matrix, and the types of its buffers."""
    pitch, blocks = -(-k // 16) * 16, -(-k // 128)
    scales = Matrix("f32", rows, blocks, 1, rows, (rows * blocks,))
    of_scales = jax.ShapeDtypeStruct((count, blocks, rows), np.float32)
    if dtype == "f32":
        return scales, [of_scales]
    values = Matrix(dtype, rows, k, pitch, 1, (rows * pitch,), scales=Scales(scales))
    return values, [jax.ShapeDtypeStruct((count, rows, pitch), FP8_DTYPES[dtype]), of_scales]


@pytest.mark.parametrize(
    "seed", [x if x in (0, 7, 11) else pytest.param(x, marks=slow_to_emulate) for x in range(36)]
)
def test_an_epilogue_quantises_what_it_would_store(h100, rng, seed):
    dice, dtype = random.Random(seed), ("e4m3", "e5m2", "f32")[seed % 3]
    wanted = [(False, True), (False,), (True,), (False, True)][seed % 4]
    m, n, count = dice.randint(65, 300), 16 * dice.randint(7, 24), dice.choice([1, 2])
    more = {"count": count, "result": dice.choice(["bf16", "f16"]), "is_gated": seed % 5 < 2}
    problem, buffers = _problem(rng, "e4m3*e4m3", (m, n, 144), GRANULARITIES[2:], **more)
    if seed % 2:
        buffers[0][0][0, m // 2, 0] = np.nan
    arrays, likes = [], [jax.ShapeDtypeStruct((count, m, n), DTYPES[more["result"]])]
    likes *= len(problem.outputs)
    for output in problem.outputs:
        copies = {x: _copy(dtype, count, *(m, n)[:: -1 if x else 1]) for x in wanted}
        matrices = (copies[x][0] if x in copies else None for x in (False, True))
        arrays.append(Quantized(*matrices, output.expression, more["result"]))
        likes += [x for _, own in copies.values() for x in own]
    problem = replace(problem, quantized=tuple(arrays)).numbered()
    plan = draw_plan(dice, problem, crowded(h100), Constraints(), ("tile", "cluster"))
    results = run_flat(gemm_program(plan, crowded(h100)), [*itertools.chain(*buffers)], likes)
    expected = []
    for stored, is_transposed in itertools.product(results[: len(arrays)], wanted):
        x = np.float32(stored.mT if is_transposed else stored)
        if dtype == "f32":
            expected.append(np.maximum.reduceat(abs(x), range(0, x.shape[-1], 128), -1).mT)
        else:
            x = np.pad(x, [(0, 0), (0, 0), (0, -x.shape[-1] % 16)])
            values, scales = quantized(x, (1, 128), FP8_DTYPES[dtype])
            expected += values, scales.mT
    assert_same_bits(results[len(arrays) :], expected)
