"""complex64 on each kernel, under plans that the planner might not pick, against complex128."""

import random

import numpy as np
import pytest
from checks import ON_GPU
from emulation.plugin import runs_kernels, slow_to_emulate
from problems import (
    LAYOUTS,
    assert_plan_is_right,
    crowded,
    draw_plan,
    make_complex,
    make_problem,
    plan_for,
)

from jax_nuvec.gemm.planner import Constraints
from jax_nuvec.runtime.device import TARGETS

pytestmark = runs_kernels

# The dtypes of a and b, with a star for a conjugate; the real problem; the choice.
CASES = {
    "3xf16": (
        "c c*",
        ("f32", 70, 37, 45, "nn"),
        {"c": "full"},
        ("wgmma", "3xf16", (64, 64, 32)),
        {},
    ),
    "3xf16 swapped": (
        "c* c",
        ("f32", 38, 68, 44, "nn"),
        {},
        ("wgmma", "3xf16", (64, 64, 32)),
        {"swapped": True},
    ),
    "3xf16 by a real": (
        "c* r",
        ("f32", 37, 66, 45, "nt"),
        {},
        ("wgmma", "3xf16", (64, 64, 32)),
        {"swapped": True},
    ),
    "tf32 split": (
        "c c",
        ("tf32", 20, 21, 70, "tn"),
        {"c": "row"},
        ("wgmma", "tf32", (64, 32, 32)),
        {"splits": 2, "swapped": True},
    ),
    "mma": (
        "r c*",
        ("f32", 33, 35, 40, "nn"),
        {"c": "column"},
        ("mma", "3xtf32", (32, 64, 32)),
        {},
    ),
    "direct": (
        "c* c",
        ("f32", 6, 5, 50, "tt"),
        {"batch": (3,)},
        ("direct", "fma", (4, 4, 4)),
        {"k_lanes": 2},
    ),
    "direct by a real": (
        "c r",
        ("f32", 6, 5, 50, "nn"),
        {},
        ("direct", "fma", (2, 4, 4)),
        {"swapped": True},
    ),
}


@pytest.mark.skipif(ON_GPU, reason="a GPU runs the random sweep instead")
@pytest.mark.parametrize("name", CASES)
def test_small_cases_of_every_kernel(rng, name):
    kinds, sizes, shaping, choice, more = CASES[name]
    problem = make_complex(make_problem(*sizes, **shaping), kinds)
    device = crowded(TARGETS["sm_90"])
    assert_plan_is_right(problem, plan_for(problem, device, *choice, **more), device, rng)


@slow_to_emulate
@pytest.mark.parametrize("seed", range(160))
def test_random_shapes_layouts_tiles_and_splits(device, seed):
    dice = random.Random(seed)
    multiple, largest = dice.choice([1, 1, 2, 8]), (500, 500, 1500) if ON_GPU else (150, 150, 200)
    sizes = (multiple * -(-round(x ** dice.random()) // multiple) for x in largest)
    a, b = dice.choice(["c", "c*", "r"]), dice.choice(["c", "c*"])
    real_part = a != "r" and dice.random() < 0.15
    real = make_problem(
        dice.choice(["f32", "f32", "tf32"]),
        *sizes,
        dice.choice(LAYOUTS),
        batch=dice.choice([(1,), (1,), (3,), (2, 2)]),
        shared=dice.choice(["", "", "a", "b"]),
        c=None if real_part else dice.choice([None, "full", "row", "column"]),
    )
    problem = make_complex(real, dice.choice([f"{a} {b}", f"{b} {a}"]), real_part=real_part)
    device = dice.choice([device, crowded(device)])
    plan = draw_plan(dice, problem, device, Constraints(split_k=dice.choice([None, None, 3])))
    print(problem, plan.choice)
    assert_plan_is_right(problem, plan, device, np.random.default_rng(seed))
