"""The ping-pong consumer schedule, and inputs that pass through a warp's staging."""

import random
from dataclasses import replace

import pytest
from emulation.plugin import runs_kernels, slow_to_emulate
from problems import (
    LAYOUTS,
    OUTPUTS,
    assert_outputs_are_right,
    make_problem,
    plan_for,
    with_inputs,
    with_outputs,
)

from jax_nuvec.gemm.methods import METHODS
from jax_nuvec.gemm.plan import Choice
from jax_nuvec.gemm.planner import build_plan, candidates, choose_plan
from jax_nuvec.gemm.tiling import Tile

pytestmark = runs_kernels


@pytest.mark.parametrize(
    "seed", [x if x < 8 else pytest.param(x, marks=slow_to_emulate) for x in range(80)]
)
def test_random_plans(h100, rng, seed):
    dice, device = random.Random(seed), replace(h100, multiprocessors=2)
    kind, is_gated = dice.choice([("bf16", False), ("f16", False), ("bf16", True), ("tf32", False)])
    multiple = 8 if is_gated else dice.choice([1, 8, 8, 8])
    sizes = [multiple * dice.randint(1, x // multiple) for x in (400, 300, 400)]
    layout = "nt" if kind == "tf32" else dice.choice(LAYOUTS)
    how = {"batch": dice.choice([(1,), (2,)]), "result": dice.choice([None, None, "f32"])}
    others = [
        make_problem(
            kind,
            *sizes,
            **how | dice.choice([{}, {}, {"result": "bf16"}]),
            c=dice.choice(["full", "full", "full", "row", "column"]),
        )
        for _ in range(2 - is_gated)
    ]
    problem = with_inputs(make_problem(kind, *sizes, layout, **how), *others)
    problem = replace(problem, gate=problem.b if is_gated else None)
    problem = with_outputs(problem, *OUTPUTS[: dice.randint(1, 3)])
    method, depth = (METHODS["tf32"], 32) if kind == "tf32" else (METHODS["native"], 64)
    plan = None
    while plan is None:
        widths = [32, 64] if is_gated else [16, 48, 96, 128, 160]
        tile = Tile(dice.choice([64, 128, 128, 192]), dice.choice(widths), depth)
        choice = Choice("wgmma", method, tile, cluster=dice.choice([1, 2]), ping_pong=seed % 4 > 0)
        plan = build_plan(choice, problem, device)
    print(problem, plan.choice, plan.kernel.staged_inputs)
    assert_outputs_are_right(problem, plan, device, rng)


@pytest.mark.parametrize("tiles", [1, 2, 5])
def test_a_gated_layers_backward_tile(h100, rng, tiles):
    """A block may end on either warpgroup's turn."""
    device, sizes = replace(h100, multiprocessors=1), (128 * tiles - 24, 120, 136)
    plain = make_problem("bf16", *sizes, "nt", c="full")
    problem = with_outputs(with_inputs(plain, plain, plain), *OUTPUTS)
    plan = plan_for(problem, device, "wgmma", "native", (128, 128, 64), ping_pong=True)
    assert len(plan.kernel.staged_inputs) == 2
    assert_outputs_are_right(problem, plan, device, rng)


@pytest.mark.parametrize(("k", "is_hidden"), [(768, True), (16384, False)])
def test_the_planner_hides_a_heavy_epilogue_where_k_is_short(h100, k, is_hidden):
    plain = make_problem("bf16", 8192, 3072, k, c="row")
    assert not choose_plan(plain, h100).choice.ping_pong
    assert choose_plan(replace(plain, has_heavy_epilogue=True), h100).choice.ping_pong == is_hidden


@pytest.mark.parametrize(
    ("sizes", "layout", "width"),
    [((3833, 1024, 1024), "nn", 128), ((4910, 768, 768), "nt", 112), ((9000, 384, 384), "nn", 112)],
)
def test_a_short_single_wave_is_halved_to_hide_its_stores(h100, sizes, layout, width):
    plan = choose_plan(make_problem("bf16", *sizes, layout), h100)
    assert (plan.choice.ping_pong, plan.choice.tile[:2]) == (True, (128, width))
    assert h100.multiprocessors < plan.kernel.schedule.total <= 2 * h100.multiprocessors


@pytest.mark.parametrize("sizes", [(2048, 2048, 2048), (1418, 2048, 8192), (1024, 1024, 512)])
def test_a_deep_or_small_plain_product_stays_cooperative(h100, sizes):
    assert not choose_plan(make_problem("bf16", *sizes), h100).choice.ping_pong


def test_a_deep_product_with_a_heavy_epilogue_gets_no_credit_for_a_halved_wave(h100):
    heavy = replace(make_problem("bf16", 2048, 2048, 2048, c="row"), has_heavy_epilogue=True)
    assert not choose_plan(heavy, h100).choice.ping_pong


@pytest.mark.parametrize(("kind", "layout"), [("bf16", "nn"), ("f16", "tn"), ("tf32", "nt")])
def test_every_halved_wave_is_right(h100, rng, kind, layout):
    """Nine tiles leave one block a single turn."""
    device, problem = replace(h100, multiprocessors=5), make_problem(kind, 328, 304, 264, layout)
    plans = [x for x in candidates(problem, device) if x.choice.ping_pong]
    assert {x.choice.tile.n for x in plans} == {112, 128}
    for plan in plans:
        assert_outputs_are_right(problem, plan, device, rng)
