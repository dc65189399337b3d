"""One triangle, mirrored, on each kernel: right against float64, and exactly symmetric."""

import random
from dataclasses import replace

import numpy as np
import pytest
from checks import ON_GPU
from emulation.plugin import runs_kernels, slow_to_emulate
from problems import (
    KINDS,
    assert_plan_is_right,
    crowded,
    draw_plan,
    make_complex,
    make_problem,
    plan_for,
    random_buffers,
    run,
)

from jax_nuvec.gemm.matrix import ceil_div
from jax_nuvec.gemm.planner import Constraints
from jax_nuvec.gemm.problem import Symmetry
from jax_nuvec.gemm.program import gemm_program
from jax_nuvec.gemm.triangle import TriangularSchedule
from jax_nuvec.runtime.device import TARGETS

pytestmark = runs_kernels


def gram(kind, n, k, layout, *, kinds=None, **shaping):
    problem = make_problem(kind, n, n, k, layout, **shaping)
    return (make_complex(problem, kinds) if kinds else problem).of_one_array()


def assert_is_right_and_mirrored(problem, plan, device, rng):
    assert_plan_is_right(problem, plan, device, rng)
    buffers = random_buffers(rng, problem)
    for addend in buffers[2:]:
        addend[:] = 0
    result = run(problem, gemm_program(plan, device), buffers)
    mirrored = result.swapaxes(-1, -2)
    is_hermitian = problem.symmetry is Symmetry.HERMITIAN
    assert np.array_equal(result, mirrored.conj() if is_hermitian else mirrored)


CASES = {
    "held subtiles": (
        gram("bf16", 400, 24, "nt", c="row"),
        ("wgmma", "native", (128, 96, 64)),
        {"cluster": 2},
    ),
    "unaligned, split": (
        gram("f16", 77, 150, "tn", batch=(2,), c="full"),
        ("wgmma", "native", (64, 32, 64)),
        {"splits": 2},
    ),
    "3xf16": (gram("f32", 136, 40, "tn", c="column"), ("wgmma", "3xf16", (64, 64, 32)), {}),
    "Hermitian 3xf16": (
        gram("f32", 70, 21, "nt", kinds="c c*", c="full"),
        ("wgmma", "3xf16", (64, 64, 32)),
        {},
    ),
    "complex mma": (
        gram("tf32", 37, 20, "tn", kinds="c c"),
        ("mma", "tf32", (32, 32, 32)),
        {"swapped": True},
    ),
    "Hermitian direct": (gram("f32", 7, 40, "nt", kinds="c* c"), ("direct", "fma", (2, 4, 4)), {}),
}


@pytest.mark.skipif(ON_GPU, reason="a GPU runs the random sweep instead")
@pytest.mark.parametrize("name", CASES)
def test_small_cases_of_every_kernel(rng, name):
    (problem, choice, more), device = CASES[name], crowded(TARGETS["sm_90"])
    assert_is_right_and_mirrored(problem, plan_for(problem, device, *choice, **more), device, rng)


@slow_to_emulate
@pytest.mark.parametrize("seed", range(160))
def test_random_shapes_layouts_tiles_and_splits(device, rng, seed):
    dice = random.Random(seed)
    multiple, kinds = (
        dice.choice([1, 2, 8, 8]),
        dice.choice([None, None, None, "c c*", "c* c", "c c"]),
    )
    largest = (1500, 1500) if ON_GPU else (300, 200)
    n, k = (multiple * -(-round(2 * (x / 2) ** dice.random() ** 0.5) // multiple) for x in largest)
    problem = gram(
        dice.choice(KINDS[2:] if kinds else KINDS),
        *(n, k, dice.choice(["nt", "tn"])),
        kinds=kinds,
        batch=dice.choice([(1,), (1,), (3,)]),
        result=None if kinds else dice.choice([None, None, "f32", "bf16"]),
        c=dice.choice([None, "full", "row", "column"]),
    )
    device = dice.choice([device, crowded(device)])
    constraints = Constraints(split_k=dice.choice([None, None, 3]))
    plan = draw_plan(dice, problem, device, constraints, ("kernel", "method", "cluster"))
    print(problem, plan.choice)
    assert_is_right_and_mirrored(problem, plan, device, rng)


@pytest.mark.parametrize("n", [2, 129, 1000, 4096, 9999])
@pytest.mark.parametrize(("rows", "columns"), [(64, 256), (128, 128), (384, 160), (192, 16)])
def test_the_schedule_counts_the_tiles_that_touch_the_triangle(n, rows, columns):
    problem = replace(gram("bf16", n, 8, "nt"), batch=(3,))
    last_rows = (min(top + rows, n) for top in range(0, n, rows))
    touching = sum(ceil_div(row, columns) for row in last_rows)
    for height in 1, 4, 16:
        assert TriangularSchedule.of_product(problem, rows, columns, height).total == 3 * touching
