"""Gathered rows, a second pair of operands, and a ragged K in parts, on the GPU or the emulator."""

import random
from dataclasses import replace

import numpy as np
import pytest
from checks import assert_close, normal, widened
from emulation.plugin import runs_kernels, slow_to_emulate
from problems import (
    DTYPES,
    crowded,
    draw_plan,
    make_problem,
    plan_for,
    random_buffers,
    run_all,
    tolerance_of,
    view,
    with_groups,
    with_outputs,
)

from jax_nuvec.gemm.planner import Constraints, choose_plan
from jax_nuvec.gemm.problem import Rest
from jax_nuvec.gemm.program import gemm_program

pytestmark = runs_kernels

_TRAITS = "cluster", "resident", "ping_pong"


def _seeds(count, quick):
    return [x if x < quick else pytest.param(x, marks=slow_to_emulate) for x in range(count)]


def _draw_sizes(rng, groups, length):
    """Some are empty, and some rows are in no group."""
    return rng.multinomial(length, rng.dirichlet([0.4] * (groups + 1)))[:-1].astype(np.int32)


def _products(problem, sizes, a, b):
    """Of each group's `a` and `b`: the result and its terms' size."""
    ends, places = sizes.cumsum(), np.arange(problem.m if problem.is_ragged_in_m else problem.k)
    inside = (places >= (ends - sizes)[:, None]) & (places < ends[:, None])
    a = a * (inside[:, :, None] if problem.is_ragged_in_m else inside[:, None])
    both = np.stack([a @ b.mT, abs(a) @ abs(b).mT])
    return both.sum(1, keepdims=True) if problem.is_ragged_in_m else both


@pytest.mark.parametrize("seed", _seeds(64, 8))
def test_gathered_rows(h100, rng, seed):
    dice, axis = random.Random(seed), "mk"[seed % 2]
    rows, n, width = dice.choice([5, 300, 700]), 8 * dice.randint(1, 40), 8 * dice.randint(1, 40)
    kind, groups = dice.choice(["bf16", "f16"]), dice.choice([1, 5, 40])
    if axis == "m":
        bare = make_problem(
            kind, rows, n, width, dice.choice(["nn", "nt"]), batch=(groups,), shared="a"
        )
    else:
        bare = make_problem(kind, width, n, rows, "tn", batch=(groups,), shared="ab")
    problem = with_groups(bare, axis)
    problem = replace(problem, groups=problem.groups._replace(gathers=True))
    if seed % 4 > 1:
        problem = with_outputs(replace(problem, gate=problem.b), "sum", "x0")
    problem = problem.numbered()
    splits = dice.choice([1, 3]) if axis == "k" and not problem.gate else None
    plan = draw_plan(dice, problem, crowded(h100), Constraints(split_k=splits), _TRAITS)
    print(problem, plan.choice)
    source, sizes = normal(rng, (37, width), DTYPES[kind]), _draw_sizes(rng, groups, rows)
    indices, (_, *weights) = rng.integers(1, 37, rows, np.int32), random_buffers(rng, problem)
    a = widened(source)[indices]
    # Nothing may read these.
    source[0], indices[sizes.sum() :] = np.nan, -1
    results = run_all(
        problem, gemm_program(plan, crowded(h100)), [source, *weights, sizes, indices]
    )
    for result, b in zip(results, weights, strict=True):
        expected = _products(
            problem, sizes, a if axis == "m" else a.T, view(widened(b), problem, problem.b)
        )
        assert_close(result[: len(expected[0])], *expected)


@pytest.mark.parametrize("seed", _seeds(24, 3))
def test_a_second_pair_of_operands(h100, rng, seed):
    dice = random.Random(seed)
    sizes = dice.randint(1, 500), 8 * dice.randint(1, 40), 8 * dice.randint(1, 30)
    bare = with_groups(make_problem("bf16", *sizes, "nt", batch=(4,), shared="a"), "m")
    problem = replace(bare, second=(bare.a, bare.b)).with_groups(
        bare.groups._replace(rest=Rest.SKIPPED)
    )
    plan = draw_plan(dice, problem, crowded(h100), Constraints(), _TRAITS)
    buffers, sizes = random_buffers(rng, problem), _draw_sizes(rng, 4, problem.m)
    (result,) = run_all(problem, gemm_program(plan, crowded(h100)), [*buffers, sizes])
    a, b, other_a, other_b = (
        view(widened(x), problem, y) for x, y in zip(buffers, problem.operands, strict=True)
    )
    expected = _products(problem, sizes, a, b) + _products(problem, sizes, other_a, other_b)
    assert_close(result[0, : sizes.sum()], *expected[:, 0, : sizes.sum()])


@pytest.mark.parametrize(
    ("kind", "kernel", "method", "tile"),
    [
        ("bf16", "wgmma", "native", (128, 64, 64)),
        ("bf16", "mma", "native", (32, 64, 32)),
        ("f32", "wgmma", "3xtf32", (64, 64, 32)),
    ],
)
def test_a_ragged_k_in_parts(h100, rng, kind, kernel, method, tile):
    problem = with_groups(make_problem(kind, 72, 136, 900, "tn", batch=(4,), shared="ab"), "k")
    plan = plan_for(problem, crowded(h100), kernel, method, tile, splits=3)
    assert plan.splits == 3
    buffers, sizes = random_buffers(rng, problem), np.int32([0, 650, 1, 130])
    (result,) = run_all(problem, gemm_program(plan, crowded(h100)), [*buffers, sizes])
    a, b = (view(widened(x), problem, y) for x, y in zip(buffers, problem.operands, strict=True))
    assert_close(result, *_products(problem, sizes, a, b), tolerance_of(plan))


@pytest.mark.parametrize(("groups", "is_split"), [(2, True), (256, False)])
def test_a_weight_gradient_with_few_tiles_splits_its_k(device, groups, is_split):
    bare = make_problem("bf16", 256, 256, 65536, "tn", batch=(groups,), shared="ab")
    assert (choose_plan(with_groups(bare, "k"), device).splits > 1) == is_split
