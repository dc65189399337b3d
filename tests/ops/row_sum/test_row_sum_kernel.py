"""The row-sum kernel against float64: on the GPU if there is one, and otherwise emulated."""

import itertools
import math
import random
import sys
from dataclasses import replace

import emulation
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import ON_GPU, assert_close, like, normal, widened
from problems import DTYPES

import jax_nuvec as nv
from jax_nuvec.gemm.matrix import ITEM_BYTES
from jax_nuvec.ops.row_sum.launch import row_sum_program
from jax_nuvec.ops.row_sum.plan import USUAL_CHOICES, Choices, plan_row_sum
from jax_nuvec.runtime.custom_call import ROW_SUM_TARGET, run_program
from jax_nuvec.runtime.device import TARGETS
from jax_nuvec.runtime.nvrtc import compile_kernel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC and the emulator need Linux")

# Far less than one missed term of the longest row here.
TOLERANCE = 2.0**-22
SHORT_PARTS = Choices(threads=64, part_bytes=256)


@pytest.fixture(scope="module")
def one_sm(device):
    """Even a small array then gets the plan of a large one."""
    return replace(device, multiprocessors=1)


def sums_of(x, device, choices=USUAL_CHOICES, result_dtype=None):
    (dtype,) = (name for name in ("f16", "bf16", "f32") if DTYPES[name] == x.dtype)
    passes = plan_row_sum(*x.shape, dtype, device, choices)
    program = row_sum_program(passes, result_dtype or dtype, device)
    result = like(len(x), dtype=DTYPES[result_dtype or dtype])
    if ON_GPU:
        return np.asarray(jax.jit(lambda x: run_program(ROW_SUM_TARGET, program, [x], result))(x))
    return emulation.run_program(program, [x], [result])[0]


def assert_sums_are_right(x, *arguments):
    assert_close(sums_of(x, *arguments), widened(x).sum(-1), abs(widened(x)).sum(-1), TOLERANCE)


@pytest.mark.parametrize(
    ("dtype", "rows", "length", "staged", "lanes", "rounds"),
    [
        ("bf16", 4099, 1, True, 1, 16),
        ("bf16", 601, 33, True, 1, 1),
        ("f16", 999, 6, True, 1, 3),
        ("f32", 71, 129, True, 8, 1),
        ("f32", 35, 258, True, 16, 1),
        ("bf16", 9, 2053, True, 64, 1),
        ("f32", 1601, 4, False, 1, 6),
        ("f16", 131, 72, False, 8, 4),
        ("bf16", 11, 1000, False, 32, 1),
        ("f32", 3, 8192, False, 256, 1),
    ],
)
def test_whole_rows(rng, one_sm, dtype, rows, length, staged, lanes, rounds):
    (step,) = plan_row_sum(rows, length, dtype, one_sm)
    assert (step.is_staged, step.lanes, step.rounds) == (staged, lanes, rounds)
    assert_sums_are_right(normal(rng, (rows, length), DTYPES[dtype]), one_sm)


@pytest.mark.parametrize(
    ("dtype", "length", "choices", "passes"),
    [
        ("bf16", 40_008, USUAL_CHOICES, 2),
        ("f16", 50_257, USUAL_CHOICES, 2),
        ("f32", 4097, SHORT_PARTS, 3),
    ],
)
def test_rows_in_parts(rng, device, dtype, length, choices, passes):
    assert len(plan_row_sum(3, length, dtype, device, choices)) == passes
    assert_sums_are_right(normal(rng, (3, length), DTYPES[dtype]), device, choices, "f32")


@pytest.mark.parametrize("seed", range(200 if ON_GPU else 16))
def test_random_shapes_and_choices(rng, one_sm, seed):
    pick = random.Random(seed)
    dtype = pick.choice(["f16", "bf16", "f32"])
    length = round(10_000 ** pick.random()) * pick.choice([1, 1, 2, 4, 8])
    rows = pick.randint(1, max(3, 40_000 // length))
    choices = Choices(
        threads=pick.choice([32, 128, 256, 512]),
        thread_bytes=pick.choice([16, 64, 96, 128]),
        always_staged=pick.random() < 0.2,
    )
    assert_sums_are_right(normal(rng, (rows, length), DTYPES[dtype]), one_sm, choices, "f32")


def test_a_long_positive_sum_stays_accurate(rng, device):
    x = rng.uniform(1, 2, (1, 2**21)).astype(np.float32)
    assert_close(sums_of(x, device), widened(x).sum(-1), widened(x).sum(-1), 2.0**-23)


@pytest.mark.parametrize("length", [33, 72])
def test_special_values_stay_in_their_rows(device, length):
    x = np.ones((7, length), np.float16)
    x[1, 0], x[2, -1], x[3, :2], x[5] = np.inf, np.nan, (np.inf, -np.inf), -0.0
    x[6, :4] = 60_000, 60_000, -60_000, -60_000
    sums = sums_of(x, device)
    np.testing.assert_array_equal(sums, [length, np.inf, np.nan, np.nan, length, 0, length - 4])
    assert not np.signbit(sums[5])


@pytest.mark.parametrize(("length", "many"), [(7, 1030), (129, 70), (50_257, 8)])
def test_a_rows_bits_do_not_depend_on_its_place(rng, one_sm, length, many):
    row = normal(rng, (1, length)) * np.exp2(rng.integers(-8, 8, length), dtype=np.float32)
    sums = [sums_of(np.repeat(row, count, 0), one_sm) for count in (1, many)]
    assert len(np.unique(np.concatenate(sums))) == 1


def test_every_plan_fits_and_orders_its_sums_by_length_alone():
    lengths = *range(1, 300), *(round(1.3**x) + odd for x in range(22, 90) for odd in (0, 1))
    for length, dtype in itertools.product(lengths, ("bf16", "f32")):
        orders = set()
        for rows, device in itertools.product((1, 2**36 // length + 1), TARGETS.values()):
            passes = plan_row_sum(rows, length, dtype, device)
            orders.add(tuple((step.part_length, step.run, step.lanes) for step in passes))
            assert all(x.blocks < 2**31 and x.shared_bytes < 40_000 for x in passes)
            workspace = sum(step.workspace_bytes for step in passes)
            assert workspace <= 256 + rows * length * ITEM_BYTES[dtype] / 1000
        assert len(orders) == 1


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("dtype", "length"),
    [("f32", 8192), ("f16", 3), ("bf16", 33), ("bf16", 72), ("bf16", 2**23), ("bf16", 2**32 + 1)],
)
def test_no_spills(target, dtype, length):
    device = TARGETS[target]
    passes = plan_row_sum(math.ceil(2**26 / length), length, dtype, device)
    for kernel in row_sum_program(passes, dtype, device).kernels:
        log = compile_kernel(kernel).log
        assert " 0 bytes stack frame, 0 bytes spill stores" in log
        assert "warning" not in log


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(2**26 + 1, 33), (2**18 + 1, 8192), (2, 2**30 + 1), (2**31 + 8,)]
)
def test_more_than_2_to_the_31_elements(shape):
    corner, before = jnp.full((1,) * len(shape), 3, jnp.bfloat16), [(n - 1, 0, 0) for n in shape]
    sums = nv.row_sum(jax.lax.pad(corner, jnp.bfloat16(0), before))
    assert (float(sums.ravel()[-1]), float(sums.sum())) == (3, 3)
