"""Each kernel, under plans that the planner might not pick, against float64."""

import random
from dataclasses import replace

import numpy as np
import pytest
from problems import (
    KINDS,
    LAYOUTS,
    assert_plan_is_right,
    make_problem,
    plan_for,
    random_buffers,
    run,
)

from jax_nuvec.codegen.gemm import gemm_program
from jax_nuvec.planning.planner import Constraints, candidates

pytestmark = pytest.mark.gpu


def crowded(device):
    """With few SMs, a persistent block works through many tiles even of a small product."""
    return replace(device, multiprocessors=4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("kind", "method", "tile", "k"),
    [
        ("bf16", "native", (128, 256, 64), 392),
        ("f16", "native", (192, 96, 32), 40),
        ("tf32", "tf32", (128, 256, 32), 392),
        ("f32", "3xtf32", (128, 128, 32), 392),
        ("f32", "3xf16", (128, 128, 32), 4392),
    ],
)
def test_hopper_main_loops_with_partial_tiles(h100, rng, layout, kind, method, tile, k):
    problem, device = make_problem(kind, 520, 776, k, layout), crowded(h100)
    plan = plan_for(problem, device, "wgmma", method, tile, cluster=2, swapped=layout == "tt")
    assert_plan_is_right(problem, plan, device, rng)


def test_3xtf32_tiles_of_one_step(h100, rng):
    """The warpgroups take turns, and neither may run a tile ahead of the other."""
    problem, device = make_problem("f32", 1024, 1024, 32), crowded(h100)
    plan = plan_for(problem, device, "wgmma", "3xtf32", (128, 128, 32))
    assert_plan_is_right(problem, plan, device, rng)


def test_a_tile_that_starts_at_an_odd_column_reads_its_own_bias(device, rng):
    problem = make_problem("bf16", 4, 16, 8, c="row")
    assert_plan_is_right(
        problem, plan_for(problem, device, "direct", "fma", (1, 1, 8)), device, rng
    )


@pytest.mark.parametrize("seed", range(240))
def test_random_shapes_layouts_tiles_and_splits(device, rng, seed):
    dice = random.Random(seed)
    multiple = dice.choice([1, 1, 2, 8, 8])
    m, n, k = (
        multiple * -(-round(largest ** dice.random()) // multiple) for largest in (700, 700, 3000)
    )
    problem = make_problem(
        dice.choice(KINDS),
        *(m, n, k),
        dice.choice(LAYOUTS),
        batch=dice.choice([(1,), (1,), (3,), (2, 3), (2, 2, 2)]),
        shared=dice.choice(["", "", "a", "b"]),
        result=dice.choice([None, None, "f32", "bf16"]),
        c=dice.choice([None, "full", "row", "column"]),
    )
    device = dice.choice([device, crowded(device)])
    by_method = {}
    for plan in candidates(problem, device, Constraints(split_k=dice.choice([None, None, 3, 40]))):
        by_method.setdefault((plan.choice.kernel, plan.choice.method), []).append(plan)
    plan = dice.choice(dice.choice(list(by_method.values())))
    print(problem, plan.choice)
    assert_plan_is_right(problem, plan, device, rng)


@pytest.mark.parametrize("kind", ["bf16", "f32"])
def test_split_k_gives_the_same_bits_every_time(device, rng, kind):
    problem = make_problem(kind, 200, 136, 20_000)
    plan = next(candidates(problem, device, Constraints(split_k=24)))
    program, buffers = gemm_program(plan, device), random_buffers(rng, problem)
    first, *later = (run(problem, program, buffers) for _ in range(5))
    assert plan.splits > 1
    assert all(np.array_equal(first, again) for again in later)
