"""The FP8 main loop, on the GPU or the emulator."""

import random
from dataclasses import replace

import numpy as np
import pytest
from checks import assert_close, widened
from emulation.plugin import runs_kernels, slow_to_emulate
from fp8_checks import FP8_SUM, GRANULARITIES, quantized, real, uneven
from problems import crowded, draw_plan, make_problem, plan_for, run_all, with_groups, with_outputs

from jax_nuvec.gemm.planner import Constraints
from jax_nuvec.gemm.problem import Accuracy, Matrix, Scales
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
