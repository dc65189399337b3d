"""Each kernel, under plans that the planner might not pick, against float64.

Without a GPU the quicker cases run on the emulator, and NUVEC_EMULATE_ALL=1 adds the others.
"""

import random
from dataclasses import replace

import numpy as np
import pytest
from checks import F32_SUM, ON_GPU, assert_close, assert_product, widened
from emulation.plugin import runs_kernels, slow_to_emulate
from problems import (
    KINDS,
    LAYOUTS,
    assert_plan_is_right,
    crowded,
    draw_plan,
    make_problem,
    plan_for,
    random_buffers,
    run,
    run_all,
    view,
    with_outputs,
    without_fix_up,
)

from jax_nuvec.gemm.backends import BACKENDS
from jax_nuvec.gemm.plan import Plan
from jax_nuvec.gemm.planner import Constraints, build_plan, candidates
from jax_nuvec.gemm.program import gemm_program
from jax_nuvec.runtime.device import TARGETS

pytestmark = runs_kernels
only_emulated = pytest.mark.skipif(ON_GPU, reason="a GPU runs the random sweep instead")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("kind", "method", "tile", "k"),
    [
        ("bf16", "native", (128, 256, 64), 392),
        ("f16", "native", (192, 96, 32), 40),
        ("tf32", "tf32", (128, 256, 32), 392),
        pytest.param("f32", "3xtf32", (128, 128, 32), 392, marks=slow_to_emulate),
        pytest.param("f32", "3xf16", (128, 128, 32), 4392, marks=slow_to_emulate),
    ],
)
def test_hopper_main_loops_with_partial_tiles(h100, rng, layout, kind, method, tile, k):
    problem, device = make_problem(kind, 520, 776, k, layout), crowded(h100)
    plan = plan_for(problem, device, "wgmma", method, tile, cluster=2, swapped=layout == "tt")
    assert_plan_is_right(problem, plan, device, rng)


@pytest.mark.parametrize(
    "layout", ["tn", *(pytest.param(x, marks=slow_to_emulate) for x in ("nn", "nt", "tt"))]
)
@pytest.mark.parametrize(
    ("kind", "method", "tile", "k"),
    [
        ("tf32", "tf32", (128, 256, 32), 136),
        ("tf32", "tf32", (16, 16, 16), 40),
        pytest.param("tf32", "tf32", (128, 128, 16), 140, marks=slow_to_emulate),
        pytest.param("tf32", "tf32", (64, 128, 16), 137, marks=slow_to_emulate),
        pytest.param("f32", "3xf16", (128, 64, 32), 4393, marks=slow_to_emulate),
        ("f32", "3xf16", (64, 128, 32), 1064),
    ],
)
def test_ampere_main_loops_with_partial_tiles(a100, rng, layout, kind, method, tile, k):
    problem = make_problem(kind, *((520, 776) if ON_GPU else (72, 136)), k, layout, c="row")
    assert_plan_is_right(problem, plan_for(problem, a100, "mma", method, tile), a100, rng)


@pytest.mark.parametrize(
    ("layout", "tile"), [("nn", (128, 256, 32)), ("tt", (64, 256, 16)), ("nt", (64, 64, 32))]
)
def test_mma_rounds_each_operand_to_tf32_once(a100, rng, layout, tile):
    problem = make_problem("tf32", 72, 136, 136, layout)
    wanted = [rng.choice([-1.0, 1.0], x.size) for x in random_buffers(rng, problem)]
    # Truncating would take the one down a place, and rounding twice would take the other up.
    buffers = [np.float32(x * rng.choice([1 - 2.0**-13, 1 + 2.0**-12], x.size)) for x in wanted]
    plan = plan_for(problem, a100, "mma", "tf32", tile)
    a, b = view(wanted[0], problem, problem.a), view(wanted[1], problem, problem.b)
    np.testing.assert_array_equal(run(problem, gemm_program(plan, a100), buffers), a @ b.mT)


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


@slow_to_emulate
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
    plan = draw_plan(dice, problem, device, Constraints(split_k=dice.choice([None, None, 3, 40])))
    print(problem, plan.choice)
    assert_plan_is_right(problem, plan, device, rng)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(x, marks=slow_to_emulate) for x in range(4, 80))]
)
def test_random_products_with_a_very_short_k(device, rng, seed):
    dice = random.Random(seed)
    problem = make_problem(
        dice.choice(KINDS),
        *(
            dice.randint(1, 300),
            dice.randint(32, 150) * dice.choice([1, 1, 2, 4]),
            dice.randint(1, 32),
        ),
        dice.choice(LAYOUTS),
        batch=dice.choice([(1,), (3,), (2, 2)]),
        shared=dice.choice(["", "a", "b"]),
        result=dice.choice([None, "f32", "bf16"]),
        c=dice.choice([None, "full", "row", "column"]),
    )
    plans = [plan for plan in candidates(problem, device) if plan.choice.kernel == "outer"]
    assert_plan_is_right(problem, dice.choice(plans), device, rng)


@pytest.mark.parametrize("kernel", ["wgmma", "mma"])
@pytest.mark.parametrize("layout", ["nn", "tt"])
def test_3xtf32_tells_overflows_of_its_scale_from_infinities(h100, rng, kernel, layout):
    problem = make_problem("f32", 20, 72, 44, layout)
    buffers = random_buffers(rng, problem)
    (a,), (b,) = view(buffers[0], problem, problem.a), view(buffers[1], problem, problem.b)
    a[2] *= 2.0**110
    a[3, 43], a[4, 0], a[4, 9] = np.inf, np.inf, -np.inf
    # TF32 keeps no bit of this subnormal, and none of this NaN's payload.
    b[:2, 43] = 2.0**-149, 0
    a.view(np.uint32)[5, 7] = 0x7F800001
    plan = plan_for(problem, h100, kernel, "3xtf32", (64, 64, 32))
    (actual,) = run(problem, gemm_program(plan, h100), buffers)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(actual[3:6], np.einsum("mk,nk", widened(a[3:6]), widened(b)))
    assert_product(np.delete(actual, [3, 4, 5], 0), np.delete(a, [3, 4, 5], 0), b.T)


@slow_to_emulate
@pytest.mark.parametrize("kind", ["bf16", "f32"])
def test_split_k_gives_the_same_bits_every_time(device, rng, kind):
    problem = make_problem(kind, 200, 136, 20_000)
    plan = next(candidates(problem, device, Constraints(split_k=24)))
    program, buffers = gemm_program(plan, device), random_buffers(rng, problem)
    first, *later = (run(problem, program, buffers) for _ in range(5))
    assert plan.splits > 1
    assert all(np.array_equal(first, again) for again in later)


def small_case(target, kind, sizes, layout, kernel, method, tile, **more):
    """`more` goes to the problem or to the choice, whichever knows the name."""
    shaping = {name: more.pop(name) for name in ("batch", "shared", "result", "c") if name in more}
    problem, device = make_problem(kind, *sizes, layout, **shaping), crowded(TARGETS[target])
    return problem, plan_for(problem, device, kernel, method, tile, **more), device


def hopper_case(kind, sizes, layout, method, tile, **more):
    return small_case("sm_90", kind, sizes, layout, "wgmma", method, tile, **more)


def mma_case(target, kind, sizes, layout, method, tile, **more):
    return small_case(target, kind, sizes, layout, "mma", method, tile, **more)


def direct_case(kind, sizes, layout, tile, **more):
    return small_case("sm_90", kind, sizes, layout, "direct", "fma", tile, **more)


def outer_case(kind, sizes, layout, tile, **more):
    return small_case("sm_90", kind, sizes, layout, "outer", "fma", (*tile, sizes[2]), **more)


SMALL_CASES = {
    "held subtiles, stored by lanes": lambda: hopper_case(
        "bf16", (300, 259, 72), "nt", "native", (64, 128, 64), c="row", resident=2
    ),
    "shifted rows that end inside a piece": lambda: hopper_case(
        "f16", (70, 321, 40), "nn", "native", (64, 256, 64), batch=(2,)
    ),
    "shifted rows of narrow subtiles": lambda: hopper_case(
        "bf16", (37, 178, 40), "nt", "native", (64, 80, 64)
    ),
    "shifted rows of f32": lambda: hopper_case(
        "bf16", (37, 131, 40), "nt", "native", (64, 64, 64), result="f32"
    ),
    "shifted rows of pairs": lambda: mma_case(
        "sm_80", "bf16", (37, 198, 40), "nt", "native", (64, 128, 32), result="f32"
    ),
    "few rows, three batch axes": lambda: hopper_case(
        "f16", (9, 48, 136), "nt", "native", (64, 16, 128), batch=(2, 2, 2), shared="b", c="column"
    ),
    "wgmma, repacked and split": lambda: hopper_case(
        "bf16", (67, 45, 333), "tn", "native", (64, 48, 64), batch=(2,), splits=3, c="full"
    ),
    "parts that are discarded once read": lambda: hopper_case(
        "bf16", (44, 24, 1280), "nt", "native", (64, 32, 64), splits=20
    ),
    "3xtf32 nn, carried sums": lambda: hopper_case(
        "f32", (136, 72, 1064), "nn", "3xtf32", (128, 128, 32), cluster=2
    ),
    "3xtf32 tt, split": lambda: hopper_case(
        "f32", (72, 136, 200), "tt", "3xtf32", (64, 64, 32), splits=2, c="row"
    ),
    "3xf16 nn, carried sums": lambda: hopper_case(
        "f32", (136, 72, 2088), "nn", "3xf16", (128, 128, 32), cluster=2
    ),
    "3xf16 tt, unaligned": lambda: hopper_case(
        "f32", (133, 131, 77), "tt", "3xf16", (64, 64, 32), swapped=True, result="bf16"
    ),
    "3xf16 nt, rows that a cluster decomposes": lambda: hopper_case(
        "f32", (3, 2, 16451), "nt", "3xf16", (64, 64, 32)
    ),
    "3xf16 nn, scales for each part": lambda: hopper_case(
        "f32", (21, 37, 333), "nn", "3xf16", (64, 64, 32), batch=(2,), shared="b", splits=3
    ),
    "mma nn": lambda: mma_case("sm_80", "bf16", (136, 136, 328), "nn", "native", (128, 128, 64)),
    "mma nt, pieces of 4 bytes": lambda: mma_case(
        "sm_86", "f16", (70, 38, 162), "nt", "native", (64, 32, 32), batch=(3,), shared="a"
    ),
    "mma tn, through registers": lambda: mma_case(
        "sm_90", "bf16", (37, 71, 99), "tn", "native", (32, 64, 32), c="full"
    ),
    "mma tt, repacked and split": lambda: mma_case(
        "sm_86", "f16", (67, 45, 333), "tt", "native", (64, 64, 32), alignment=16, splits=2
    ),
    "mma tf32 nt": lambda: mma_case(
        "sm_80", "tf32", (72, 40, 100), "nt", "tf32", (64, 32, 16), swapped=True
    ),
    "mma tf32 tn": lambda: mma_case("sm_86", "tf32", (70, 41, 100), "tn", "tf32", (32, 32, 32)),
    "mma 3xtf32 nn": lambda: mma_case("sm_80", "f32", (72, 72, 136), "nn", "3xtf32", (64, 64, 32)),
    "mma 3xtf32 tt": lambda: mma_case("sm_86", "f32", (33, 65, 99), "tt", "3xtf32", (32, 64, 32)),
    "direct nn, lanes in many warps": lambda: direct_case(
        "f16", (2, 72, 520), "nn", (2, 8, 4), k_lanes=32
    ),
    "direct nt, compensated": lambda: direct_case(
        "f32", (37, 3, 4100), "nt", (2, 4, 8), k_lanes=64, c="column"
    ),
    "direct tn, tiny matrices": lambda: direct_case(
        "f32", (3, 3, 3), "tn", (4, 4, 4), batch=(300,)
    ),
    "direct tt, many parts": lambda: direct_case("bf16", (5, 7, 2500), "tt", (1, 2, 8), splits=40),
    "outer tt, odd rows": lambda: outer_case("bf16", (70, 251, 7), "tt", (32, 128), c="row"),
    "outer nn, aligned rows": lambda: outer_case("f16", (37, 272, 12), "nn", (64, 256), c="full"),
    "outer nt, odd matrices": lambda: outer_case(
        "f32", (19, 66, 31), "nt", (16, 64), batch=(3,), shared="b", c="column"
    ),
    "outer tn, one term": lambda: outer_case("f32", (41, 128, 1), "tn", (32, 64), result="bf16"),
}


@only_emulated
@pytest.mark.parametrize("name", SMALL_CASES)
def test_small_cases_of_every_kernel(rng, name):
    assert_plan_is_right(*SMALL_CASES[name](), rng)


@only_emulated
@pytest.mark.parametrize("rows", [[70], range(100)], ids=["strips", "whole tiles"])
@pytest.mark.parametrize(
    "name", ["3xtf32 nn, carried sums", "3xf16 tt, unaligned", "mma 3xtf32 tt"]
)
def test_the_guard_fixes_up_rows_with_an_infinity(rng, name, rows):
    problem, plan, device = SMALL_CASES[name]()
    program, buffers = gemm_program(plan, device), random_buffers(rng, problem)
    (a,), (b,) = view(buffers[0], problem, problem.a), view(buffers[1], problem, problem.b)
    is_infinite = np.isin(range(problem.m), np.mod(rows, problem.m - 1))
    a[is_infinite, 5] = np.inf
    (unguarded,), (actual,) = (run(problem, x, buffers) for x in (without_fix_up(program), program))
    assert np.isnan(widened(unguarded)).any()
    assert (widened(actual[is_infinite]) == np.inf * b[:, 5]).all()
    assert_product(actual[~is_infinite], a[~is_infinite], b.T)


def assert_outputs_are_right(problem, plan, device, buffers):
    """No output is a bare accumulator, and only some read the input."""
    problem = with_outputs(problem, "3 * sum", "x0 - sum", "fabsf(sum) + 2 * x0")
    program = gemm_program(build_plan(plan.choice, problem, device), device)
    a, b, c = (view(widened(x), problem, y) for x, y in zip(buffers, problem.operands, strict=True))
    total, size = (f(a) @ f(b).swapaxes(-1, -2) for f in (np.positive, abs))
    expected = 3 * total, c - total, abs(total) + 2 * c
    for actual, wanted in zip(run_all(problem, program, buffers), expected, strict=True):
        assert_close(actual, wanted, 3 * size + 2 * abs(c), F32_SUM)


@only_emulated
@pytest.mark.parametrize(
    "name",
    [
        "held subtiles, stored by lanes",
        "few rows, three batch axes",
        "wgmma, repacked and split",
        "mma tn, through registers",
        "direct nt, compensated",
        "outer tt, odd rows",
    ],
)
def test_each_output_has_its_own_expression(rng, name):
    problem, plan, device = SMALL_CASES[name]()
    assert_outputs_are_right(problem, plan, device, random_buffers(rng, problem))


@pytest.mark.parametrize("rows", [1, 70], ids=["strips", "whole tiles"])
def test_the_fix_up_kernel_evaluates_each_output(h100, rng, rows):
    """The f16 parts lose the small values of these rows, which are all that B does not zero."""
    problem = make_problem("f32", 70, 40, 40, c="row")
    buffers = random_buffers(rng, problem)
    (a,), (b,) = view(buffers[0], problem, problem.a), view(buffers[1], problem, problem.b)
    a[:rows, 0], b[:, 0] = 2.0**60, 0
    plan = plan_for(problem, h100, "wgmma", "3xf16", (64, 64, 32))
    assert_outputs_are_right(problem, plan, h100, buffers)


@pytest.mark.parametrize("name", ["direct nn, lanes in many warps", "outer tt, odd rows"])
def test_operands_of_two_dtypes(device, rng, name):
    """No method asks for them yet, so this builds the kernel's plan itself."""
    problem, plan, _ = SMALL_CASES[name]()
    problem = replace(problem, b=replace(problem.b, dtype="f32"))
    kernel = BACKENDS[plan.choice.kernel].build(plan.choice, problem, device)
    assert_plan_is_right(problem, Plan(problem, kernel), device, rng)
