"""The kernels that decode a quantised weight, on the GPU or the emulator."""

import random
from dataclasses import replace

import jax
import numpy as np
import pytest
from checks import F32_SUM, ON_GPU, assert_close, bf16, f16, f32, widened
from emulation.plugin import on_emulator, runs_kernels, slow_to_emulate
from fp8_checks import assert_same_bits
from packings import draw_packing, draw_weight, pack
from problems import DTYPES, crowded, draw_plan, make_problem, run_all, with_groups, with_outputs

from jax_nuvec.gemm.matrix import Packed
from jax_nuvec.gemm.packing import Packing
from jax_nuvec.gemm.planner import Constraints
from jax_nuvec.gemm.program import gemm_program
from jax_nuvec.ops.dequantize import lowering
from jax_nuvec.ops.dequantize.reference import Dequantization

pytestmark = runs_kernels


def _packed(problem, packing, *, is_gated=False):
    b = replace(problem.b, packed=Packed(packing))
    gated = replace(problem, b=b, gate=b if is_gated else None)
    return with_outputs(gated, *["sum", "x0"][: 1 + is_gated])


def _run(problem, plan, device, x, weights, *others):
    codes, rest = [w[0] for w in weights], [y for w in weights for y in w[1:]]
    return run_all(problem, gemm_program(plan, device), [x, *codes, *others, *rest])


def _plan(dice, problem, device, kernel, constraints=Constraints()):  # noqa: B008
    traits = "tile", "cluster", "k_lanes"
    return draw_plan(
        dice, problem, device, constraints, traits, lambda x: x.choice.kernel == kernel
    )


def _some(count, *emulated):
    return [x if x in emulated else pytest.param(x, marks=slow_to_emulate) for x in range(count)]


@pytest.mark.parametrize("seed", _some(60, 0, 1, 2, 5))
def test_random_plans(device, rng, seed):
    dice, kernel, is_gated = random.Random(seed), ("skinny", "wgmma")[seed % 2], seed % 6 == 2
    m = dice.randint(1, 40 if kernel == "skinny" else 300)
    n, k, count = dice.randint(1, 300), 8 * dice.randint(1, 150), dice.choice([1, 2])
    kind, packing = dice.choice(["bf16", "f16"]), draw_packing(dice)
    bare = make_problem(kind, m, n, k, "nt", batch=(count,), result=dice.choice(["f32", kind]))
    problem = _packed(bare, packing, is_gated=is_gated)
    x = rng.standard_normal((count, m, k)).astype(DTYPES[kind])
    stored, weights = zip(
        *(draw_weight(rng, packing, (count, k, n)) for _ in problem.weights), strict=True
    )
    constraints = Constraints(split_k=None if is_gated else dice.choice([1, 1, 2]))
    plan = _plan(dice, problem, crowded(device), kernel, constraints)
    print(problem, plan.choice)
    for result, w in zip(_run(problem, plan, crowded(device), x, stored), weights, strict=True):
        # One kernel rounds the weight to x's dtype, and the other scales each group's sum.
        w = widened(np.float32(w).astype(x.dtype)) if plan.choice.kernel == "wgmma" else w
        assert_close(result, widened(x) @ w, abs(widened(x)) @ abs(w), F32_SUM)


@pytest.mark.parametrize("seed", _some(12, 0))
def test_ragged_groups(device, rng, seed):
    dice, sizes = random.Random(seed), np.int32([3, 0, 37, 1])
    m, n, k, packing = 45, dice.randint(1, 200), 8 * dice.randint(1, 80), draw_packing(dice)
    dense = make_problem("bf16", m, n, k, "nt", batch=(4,), shared="a", result="f32")
    problem = _packed(with_groups(dense, "m"), packing)
    x, (stored, w) = rng.standard_normal((m, k)).astype(bf16), draw_weight(rng, packing, (4, k, n))
    (result,) = _run(problem, _plan(dice, problem, device, "skinny"), device, x, [stored], sizes)
    own = np.concatenate([w.repeat(sizes, 0), np.zeros((4, k, n))])
    assert_close(
        result[0], np.vecmat(widened(x), own), np.vecmat(abs(widened(x)), abs(own)), F32_SUM
    )


PACKINGS = (
    *(Packing("int4", 32, "f16", True), Packing("int8", 64, "bf16", True)),
    *(Packing("e2m1", 32, "e8m0", False), Packing("e4m3", 128, "f32", False)),
    *(Packing("int4", 128, "bf16", False), Packing("int8", 128, "f32", False)),
)


def _every_code(rng, packing, k):
    """Each column has one code, at every place of a block."""
    codes = np.arange(16 if packing.column_bytes == 64 else 256, dtype=np.uint8)
    return draw_weight(rng, packing, (k, len(codes)), codes=np.tile(codes, (128, 1)))


@pytest.mark.parametrize("dtype", [bf16, f16, f32], ids=lambda x: np.dtype(x).name)
@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_every_code_dequantises_exactly(device, rng, packing, dtype):
    k = {bf16: 128, f16: 125, f32: 126}[dtype]
    stored, values = _every_code(rng, packing, k)
    how = Dequantization(packing, (128 - k, 0), np.dtype(dtype), None)
    run = lowering.run_plan if ON_GPU else on_emulator(lowering.run_plan)
    like = jax.ShapeDtypeStruct(values.T.shape, dtype)
    result = jax.jit(lambda *x: run(how, device, x, like))(*stored)
    expected = np.float32(values.T).astype(dtype)
    assert_same_bits(result, expected)
    assert_same_bits(jax.jit(lambda *x: lowering.reference(*x, how=how))(*stored), expected)


@pytest.mark.parametrize("seed", _some(24, 3, 20))
def test_every_code_multiplies_exactly(device, rng, seed):
    packing, kind, kernel = (
        PACKINGS[seed % 6],
        ("bf16", "f16")[seed // 6 % 2],
        ("skinny", "wgmma")[seed // 12],
    )
    stored, values = _every_code(rng, packing, 128)
    problem = _packed(make_problem(kind, 128, values.shape[1], 128, "nt"), packing)
    plan = _plan(random.Random(seed), problem, device, kernel)
    (result,) = _run(problem, plan, device, np.eye(128, dtype=DTYPES[kind]), [stored])
    np.testing.assert_array_equal(
        widened(result[0]), widened(np.float32(values).astype(result.dtype))
    )


@pytest.mark.parametrize("kernel", ["skinny", pytest.param("wgmma", marks=slow_to_emulate)])
def test_every_mxfp4_scale_multiplies_exactly(device, kernel):
    """Each column has one scale in its third group: from 2^-127, a subnormal, to NaN."""
    packing, scales = Packing("e2m1", 32, "e8m0", False), np.full((4, 256), 127, np.uint8)
    scales[2] = np.arange(256)
    ones = pack(np.full((128, 256), 2, np.uint8), "e2m1")
    problem = _packed(make_problem("bf16", 1, 256, 128, "nt", result="f32"), packing)
    plan = _plan(random.Random(0), problem, device, kernel)
    (result,) = _run(problem, plan, device, np.eye(1, 128, 70, dtype=bf16), [[ones, scales]])
    np.testing.assert_array_equal(result.ravel(), [*np.exp2(np.arange(-127.0, 128)), np.nan])
