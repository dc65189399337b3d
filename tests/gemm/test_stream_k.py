"""Stream-K: every SM takes a share of the K of a short last wave."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_product, bf16, like
from emulation.plugin import runs_kernels, slow_to_emulate
from problems import (
    LAYOUTS,
    OUTPUTS,
    assert_a_drawn_plan_is_right,
    make_problem,
    with_inputs,
    with_outputs,
)

import jax_nuvec as nv
from jax_nuvec.gemm import tunings
from jax_nuvec.gemm.methods import METHODS
from jax_nuvec.gemm.plan import Choice
from jax_nuvec.gemm.planner import Constraints, build_plan, choose_plan, tuned_plan
from jax_nuvec.gemm.stream_k import cut_tail
from jax_nuvec.gemm.tiling import Schedule, Tile
from jax_nuvec.gemm.tunings import decode_choice, encode_choice

# Just over one wave of the largest tiles, and deep.
AWKWARD = 2176, 2304, 16384


def draw_plan(dice, h100):
    device = replace(h100, multiprocessors=dice.choice([4, 6, 10]))
    kind, multiple = dice.choice(["bf16", "f16", "tf32"]), dice.choice([1, 8, 8])
    sizes = [multiple * dice.randint(1, x // multiple) for x in (400, 300, 900)]
    how = {"batch": dice.choice([(1,), (1,), (2,)]), "result": dice.choice([None, None, "f32"])}
    others = (make_problem(kind, *sizes, **how, c=dice.choice(["full", "row"])) for _ in range(2))
    problem = with_inputs(make_problem(kind, *sizes, dice.choice(LAYOUTS), **how), *others)
    problem = with_outputs(problem, *OUTPUTS[: dice.randint(1, 2)])
    method, depth = (METHODS["tf32"], 32) if kind == "tf32" else (METHODS["native"], 64)
    tile = Tile(dice.choice([64, 128, 192]), dice.choice([16, 48, 128, 208, 256]), depth)
    swapped, cluster = dice.random() < 0.5, dice.choice([1, 2])
    choice = Choice("wgmma", method, tile, swapped, cluster=cluster, stream_k=True)
    plan = build_plan(choice, problem, device)
    assert plan is None or plan.kernel.add_tail
    return problem, plan, device


@runs_kernels
@pytest.mark.parametrize(
    "seed", [x if x < 5 else pytest.param(x, marks=slow_to_emulate) for x in range(40)]
)
def test_random_plans(h100, rng, seed):
    assert_a_drawn_plan_is_right(draw_plan, seed, h100, rng)


@pytest.mark.gpu
@pytest.mark.usefixtures("h100")
def test_a_whole_card_gives_the_same_right_bits_in_place(rng):
    m, n, k = AWKWARD
    a, b, c = (rng.standard_normal(x, np.float32) for x in ((m, k), (k, n), (m, n)))
    a, b = jnp.asarray(a, bf16), jnp.asarray(b, bf16)

    @jax.jit
    def add_twice(a, b, c):
        return jax.lax.scan(lambda total, _: (nv.gemm(a, b, total), None), c, length=2)[0]

    (record,) = nv.explain(add_twice)(a, b, c)
    assert {"stream-K", "accumulates in place"} <= set(record.notes)
    first, again = (np.asarray(add_twice(a, b, c)) for _ in range(2))
    np.testing.assert_array_equal(first, again)
    assert_product((first - c) / 2, a, b)


@pytest.mark.parametrize("steps", [2, 17, 216])
def test_no_block_has_more_than_its_share(steps):
    problem, tile, sms = make_problem("bf16", 128, 256, 64 * steps - 5), Tile(128, 256, 64), 132
    tails = [cut_tail(problem, Schedule(1, x, 1, x), tile, 1, sms) for x in range(sms, 2 * sms)]
    assert tails[0] is None
    assert any(tails)
    for tail in filter(None, tails):
        depth, spare_blocks = tail.part_depth // tile.k, sms - (tail.parts - 1) * tail.tiles
        last_part = steps - (tail.parts - 1) * depth
        assert spare_blocks > 0
        assert 0 < last_part * -(-tail.tiles // spare_blocks) <= depth < steps


def notes_with(**options):
    m, n, k = AWKWARD
    with nv.options(target="sm_90", **options):
        (record,) = nv.explain(nv.matmul)(like(m, k, dtype=bf16), like(k, n, dtype=bf16))
    return record.notes


def test_it_is_chosen_unless_an_option_rules_it_out():
    assert "stream-K" in notes_with()
    for options in {"batch_invariant": True}, {"split_k": 1}, {"max_workspace_bytes": 1 << 20}:
        assert "stream-K" not in notes_with(**options)


def test_only_a_tuning_that_has_it_names_it(h100):
    choice = choose_plan(make_problem("bf16", *AWKWARD), h100).choice
    assert choice.stream_k
    assert decode_choice(encode_choice(choice)) == choice
    assert "stream_k" not in encode_choice(choice._replace(stream_k=False))


def test_batch_invariance_ignores_a_tuning_that_has_it(h100):
    problem = make_problem("bf16", *AWKWARD)
    key, choice = (
        tunings.problem_key(problem, batch_invariant=True),
        choose_plan(problem, h100).choice,
    )
    tunings.store(tunings.device_key(h100), {key: choice})
    with pytest.warns(match="that plan cannot run this product"):
        assert tuned_plan(problem, h100, Constraints(batch_invariant=True)) is None


def test_a_shallow_product_fills_its_waves_by_an_even_width_instead(h100):
    choice = choose_plan(make_problem("bf16", 777, 8192, 2880), h100).choice
    assert (choice.tile.n, choice.swapped, choice.stream_k) == (200, True, False)
