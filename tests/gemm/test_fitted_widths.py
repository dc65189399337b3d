"""Tiles whose width is fitted to N and to the waves, in multiples of eight."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_product, bf16
from emulation.plugin import runs_kernels, slow_to_emulate
from problems import (
    OUTPUTS,
    assert_a_drawn_plan_is_right,
    crowded,
    make_problem,
    plan_for,
    with_inputs,
    with_outputs,
)

import jax_nuvec as nv
from jax_nuvec.gemm.methods import METHODS
from jax_nuvec.gemm.plan import Choice
from jax_nuvec.gemm.planner import Constraints, build_plan, candidates, choose_plan, slab_plans
from jax_nuvec.gemm.tiling import Tile

NATIVE = METHODS["native"]
FINE = Choice("wgmma", NATIVE, Tile(128, 136, 64), swapped=True)


def draw_plan(dice, h100):
    device, kind = dice.choice([h100, crowded(h100)]), dice.choice(["bf16", "f16", "tf32"])
    sizes = dice.randint(1, 700), 8 * dice.randint(1, 60), dice.randint(1, 500)
    how = {"batch": dice.choice([(1,), (1,), (2,)]), "result": dice.choice([None, None, "f32"])}
    inputs = (dice.choice(["full", "row", "column"]) for _ in range(2))
    others = (make_problem(kind, *sizes, **how, c=x) for x in inputs)
    problem = with_inputs(make_problem(kind, *sizes, dice.choice(["nn", "nt"]), **how), *others)
    problem = with_outputs(problem, *OUTPUTS[: dice.randint(1, 2)])
    method, depth = (METHODS["tf32"], 32) if kind == "tf32" else (NATIVE, 64)
    tile = Tile(dice.choice([64, 128, 192]), dice.randrange(8, 256, 16), depth * dice.randint(1, 2))
    choice = Choice("wgmma", method, tile, swapped=True, splits=dice.choice([1, 1, 1, 2]))
    return problem, build_plan(choice, problem, device), device


@runs_kernels
@pytest.mark.parametrize(
    "seed", [x if x < 4 else pytest.param(x, marks=slow_to_emulate) for x in range(40)]
)
def test_random_plans(h100, rng, seed):
    assert_a_drawn_plan_is_right(draw_plan, seed, h100, rng)


@pytest.mark.gpu
@pytest.mark.usefixtures("h100")
@pytest.mark.parametrize("tokens", [687, 2001])
def test_a_whole_card_is_right_and_agrees_with_a_usual_width(rng, tokens):
    a, b = (
        jnp.asarray(rng.standard_normal(x, np.float32), bf16)
        for x in ((tokens, 2048), (2048, 5120))
    )
    with nv.options(tile=(128, 232, 64), split_k=1):
        fine = np.asarray(nv.matmul(a, b))
    with nv.options(tile=(128, 256, 64), split_k=1):
        np.testing.assert_array_equal(fine, np.asarray(nv.matmul(a, b)))
    assert_product(fine, a, b)


@pytest.mark.parametrize(
    ("problem", "choice"),
    [
        (make_problem("bf16", 680, 1024, 512, "nt"), FINE._replace(swapped=False)),
        (make_problem("bf16", 680, 1024, 512, "tn"), FINE),
        (make_problem("bf16", 680, 1023, 512), FINE),
        (make_problem("bf16", 680, 1024, 512), FINE._replace(cluster=2)),
        (make_problem("bf16", 680, 1024, 512), FINE._replace(tile=Tile(128, 136, 32))),
    ],
)
def test_some_plans_need_a_multiple_of_16(h100, problem, choice):
    assert build_plan(choice, problem, h100) is None
    assert build_plan(choice._replace(tile=choice.tile._replace(n=144)), problem, h100)


def test_a_last_slab_that_is_too_narrow_for_it_rules_it_out(h100):
    problem = make_problem("bf16", 259, 513, 741, "nt")
    limited = Constraints(FINE.tile, split_k=3, max_workspace_bytes=2**21)
    assert any(candidates(problem, h100, limited._replace(max_workspace_bytes=None)))
    for plan in candidates(problem, h100, limited):
        assert len(list(slab_plans(plan, h100))) > 1
    usual = choose_plan(problem, h100, limited._replace(tile=Tile(128, 144, 64)))
    assert len(list(slab_plans(usual, h100))) > 1


@pytest.mark.parametrize("sizes", [(687, 5120, 5120), (1175, 2048, 8192), (811, 4096, 11008)])
def test_any_number_of_tokens_wastes_little_of_a_wave(h100, sizes):
    plan = choose_plan(make_problem("bf16", *sizes), h100)
    (m, n, _), sms = plan.choice.tile, h100.multiprocessors
    assert n % 16 == 8
    assert plan.kernel.schedule.total <= sms
    assert sizes[0] * sizes[1] > 0.89 * sms * m * n


def test_a_single_wave_leaves_no_row_of_tiles_in_a_group_of_its_own(h100):
    for rows in range(3, 13):
        problem = make_problem("bf16", 64 * rows, 1920, 512)
        schedule = plan_for(problem, h100, "wgmma", "native", (64, 192, 64)).kernel.schedule
        assert schedule.down % schedule.group_rows != 1
