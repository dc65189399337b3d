"""The kernels for thin matrices and for unaligned rows, against float64."""

import functools
import random
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_product, bf16, f32, like, widened
from emulation.plugin import runs_kernels, slow_to_emulate
from problems import (
    KINDS,
    LAYOUTS,
    assert_plan_is_right,
    crowded,
    make_problem,
    plan_for,
    random_buffers,
    run,
    run_all,
    thin_problem,
    view,
    with_outputs,
)

import jax_nuvec as nv
from jax_nuvec.gemm.planner import Constraints, build_plan, candidates, choose_plan
from jax_nuvec.gemm.program import gemm_program
from jax_nuvec.runtime.device import TARGETS

STACKED, NARROW, REALIGNING, SHALLOW = "wgmma_stacked", "wgmma_narrow", "mma_realigning", "shallow"
KERNELS = STACKED, NARROW, REALIGNING, SHALLOW


def with_a_scale_for_each_column(problem):
    """An input that changes from matrix to matrix, but not along the rows of one."""
    (whole,) = problem.inputs
    strides = tuple(x // problem.m for x in whole.batch_strides)
    scale = replace(whole, row_stride=0, column_stride=1, batch_strides=strides)
    return replace(problem, inputs=(scale,))


CASES = {
    "stacked 3xtf32, a cluster past the batch": (
        thin_problem("f32", 16, 136, 72, batch=(21,), c="full"),
        (STACKED, "3xtf32", (128, 128, 32), {"cluster": 2}),
    ),
    "stacked bf16, half a warp tile": (
        thin_problem("bf16", 8, 72, 136, batch=(19,), c="column"),
        (STACKED, "native", (128, 64, 64), {}),
    ),
    "stacked K-major, two batch axes": (
        thin_problem("f16", 21, 48, 136, "nt", batch=(7, 2), by_columns=False, c="row"),
        (STACKED, "native", (192, 48, 128), {}),
    ),
    "stacked tf32, repacked": (
        thin_problem("tf32", 27, 40, 40, "tt", batch=(5,)),
        (STACKED, "tf32", (64, 48, 32), {}),
    ),
    "narrow 3xtf32, a cluster past the batch": (
        thin_problem("f32", 3, 136, 72, batch=(101,), c="full"),
        (NARROW, "3xtf32", (128, 128, 32), {"cluster": 2}),
    ),
    "narrow bf16, unaligned results": (
        with_a_scale_for_each_column(thin_problem("bf16", 5, 75, 136, batch=(59, 2), c="full")),
        (NARROW, "native", (128, 64, 64), {}),
    ),
    "narrow tf32, two boxes a step": (
        thin_problem("tf32", 9, 52, 44, batch=(19,), c="column"),
        (NARROW, "tf32", (64, 48, 32), {}),
    ),
    "realigned a": (
        make_problem("bf16", 77, 64, 197, batch=(3,), c="row"),
        (REALIGNING, "native", (64, 64, 32), {}),
    ),
    "realigned tt": (
        make_problem("f16", 77, 67, 131, "tt", batch=(2,), c="row"),
        (REALIGNING, "native", (64, 64, 64), {}),
    ),
    "realigned tn, split": (
        make_problem("f16", 130, 67, 331, "tn", c="row"),
        (REALIGNING, "native", (128, 32, 32), {"splits": 2}),
    ),
    "shallow, odd rows": (
        make_problem("f16", 277, 131, 64, "nt", batch=(2,), c="column"),
        (SHALLOW, "native", (256, 64, 64), {}),
    ),
    "shallow, repacked": (
        make_problem("bf16", 401, 150, 22, "tn", c="row"),
        (SHALLOW, "native", (384, 96, 32), {"alignment": 16}),
    ),
    "shallow, both operands transposed in the stage": (
        make_problem("bf16", 401, 150, 54, "tn", c="row"),
        (SHALLOW, "native", (256, 96, 64), {"alignment": 1}),
    ),
    "shallow, by elements along an odd K": (
        make_problem("f16", 277, 131, 37, "nt", batch=(2,), c="full"),
        (SHALLOW, "native", (256, 64, 64), {"alignment": 1}),
    ),
    "shallow, by runs of two": (
        make_problem("f16", 150, 70, 78, "nt", c="column"),
        (SHALLOW, "native", (128, 32, 96), {"alignment": 1}),
    ),
    "shallow, aligned results": (
        make_problem("bf16", 150, 72, 100, batch=(2,), shared="b", c="row"),
        (SHALLOW, "native", (128, 96, 128), {"alignment": 1}),
    ),
    "shallow, f32 results": (
        make_problem("bf16", 150, 77, 40, c="full", result="f32"),
        (SHALLOW, "native", (128, 64, 64), {}),
    ),
}


@pytest.fixture
def planned(name, request):
    problem, (kernel, method, tile, more) = CASES[name]
    device = crowded(request.getfixturevalue("h100" if "wgmma" in kernel else "device"))
    return problem, plan_for(problem, device, kernel, method, tile, **more), device


def integer_buffers(rng, problem):
    """Every product and sum of them is exact, in any dtype's accumulators."""
    return [rng.integers(-3, 4, x.size).astype(x.dtype) for x in random_buffers(rng, problem)]


def exact(problem, buffers):
    pairs = zip(buffers, problem.operands, strict=True)
    a, b, *inputs = (view(widened(x), problem, matrix) for x, matrix in pairs)
    with np.errstate(invalid="ignore"):
        return np.einsum("...mk,...nk->...mn", a, b), sum(inputs)


@runs_kernels
@pytest.mark.parametrize("name", CASES)
def test_normal_values(rng, planned):
    assert_plan_is_right(*planned, rng)


@runs_kernels
@pytest.mark.parametrize("name", CASES)
def test_an_infinity_at_a_rows_end_reaches_only_its_own_results(rng, planned):
    """Pieces and boxes also hold the neighbouring rows' values, and the guard must find its row."""
    problem, plan, device = planned
    buffers = integer_buffers(rng, problem)
    a, b = view(buffers[0], problem, problem.a), view(buffers[1], problem, problem.b)
    a[1::3, ..., 0, 0] = a[..., 2::7, -1] = b[..., 5::19, 0] = np.inf
    actual = run(problem, gemm_program(plan, device), buffers)
    with np.errstate(invalid="ignore"):
        expected = sum(exact(problem, buffers)).astype(actual.dtype)
    assert 0.4 < np.isfinite(widened(expected)).mean() < 0.95
    np.testing.assert_array_equal(widened(actual), widened(expected))


@runs_kernels
@pytest.mark.parametrize("name", ["narrow tf32, two boxes a step", "shallow, repacked"])
def test_each_output_has_its_own_expression(rng, planned):
    problem, plan, device = planned
    problem = with_outputs(problem, "2 * sum", "x0 - sum")
    program = gemm_program(build_plan(plan.choice, problem, device), device)
    buffers = integer_buffers(rng, problem)
    total, c = exact(problem, buffers)
    for actual, wanted in zip(
        run_all(problem, program, buffers), (2 * total, c - total), strict=True
    ):
        np.testing.assert_array_equal(widened(actual), widened(wanted.astype(actual.dtype)))


def random_problem(dice, kernel):
    more = {
        "result": dice.choice([None, None, "f32", "bf16"]),
        "c": dice.choice([None, "full", "row", "column"]),
    }
    n, k = (dice.randint(2, 300) for _ in range(2))
    if kernel in (STACKED, NARROW):
        more["batch"] = dice.choice([(dice.randint(2, 200),), (dice.randint(2, 40), 2, 2)])
        if kernel == NARROW:
            return thin_problem(dice.choice(KINDS), dice.randint(2, 15), n, 8 * -(-k // 8), **more)
        m = dice.choice([8, 16, 16, 32, dice.randint(2, 32)])
        more["by_columns"] = dice.random() < 0.6
        return thin_problem(
            dice.choice((*KINDS, "f32*bf16", "f16*f32")), m, n, k, dice.choice(LAYOUTS), **more
        )
    more |= {"batch": dice.choice([(1,), (3,), (2, 2)]), "shared": dice.choice(["", "a", "b"])}
    kind, m = dice.choice(["f16", "bf16"]), dice.randint(2, 900)
    if kernel == SHALLOW:
        n, k = (
            4 * dice.randint(8, 200) + dice.randint(1, 3),
            dice.choice([64, dice.randint(2, 128)]),
        )
    else:
        m, k = m | 1, k | 1
    return make_problem(kind, m, n, k, dice.choice(LAYOUTS), **more)


@runs_kernels
@slow_to_emulate
@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("kernel", KERNELS)
def test_random_shapes_and_tiles(request, rng, kernel, seed):
    dice = random.Random(f"{kernel} {seed}")
    device = request.getfixturevalue("h100" if "wgmma" in kernel else "device")
    problem, device = random_problem(dice, kernel), dice.choice([device, crowded(device)])
    plan = dice.choice([x for x in candidates(problem, device) if x.choice.kernel == kernel])
    print(problem, plan.choice)
    assert_plan_is_right(problem, plan, device, rng)


@runs_kernels
@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_several_rows_may_lie_in_an_operands_last_piece(device, rng, layout):
    for m, n, k in (5, 7, 3), (3, 3, 69), (69, 3, 3):
        problem = make_problem("f16", m, n, k, layout)
        plan = plan_for(problem, device, REALIGNING, "native", (64, 64, 32))
        assert plan.kernel.peeled_depth
        assert_plan_is_right(problem, plan, device, rng)


@runs_kernels
def test_the_last_piece_of_a_batch_in_parts_of_k(device, rng):
    problem = make_problem("bf16", 35, 21, 257, "tt", batch=(3, 5), shared="b")
    plan = plan_for(problem, device, REALIGNING, "native", (64, 64, 32), splits=2)
    assert plan.kernel.peeled_depth
    assert_plan_is_right(problem, plan, device, rng)


@runs_kernels
@pytest.mark.parametrize("k", [32, 33, 40, 41, 65])
def test_the_end_of_k_is_peeled_where_that_saves_a_step(device, rng, k):
    problem = make_problem("f16", 67, 24, k, "tn", batch=(8,))
    plan = plan_for(problem, device, REALIGNING, "native", (64, 32, 32))
    assert plan.kernel.steps == (1 if k <= 40 else 2)
    assert_plan_is_right(problem, plan, device, rng)


@runs_kernels
def test_a_slab_may_start_anywhere_in_a_sector(device, rng):
    problem = make_problem("f16", 37, 45, 22, batch=(6,))
    limit = Constraints(max_workspace_bytes=12_000)
    plans = candidates(problem, device, limit)
    plan = next(x for x in plans if x.choice.kernel == SHALLOW and x.passes_before)
    assert plan.first_slab.batch[0] % 2
    assert_plan_is_right(problem, plan, device, rng)


@pytest.mark.usefixtures("h100", "emulated")
@runs_kernels
def test_a_slab_of_shifted_rows_may_start_inside_a_piece(device, rng):
    problem = make_problem("f16", 37, 145, 22, batch=(6,))
    plans = candidates(problem, device, Constraints(max_workspace_bytes=30_000))
    plan = next(x for x in plans if x.first_slab and getattr(x.kernel, "shifted_staging_bytes", 0))
    assert plan.first_slab.batch[0] % 2
    assert_plan_is_right(problem, plan, device, rng)


def test_thin_matrices_on_the_right_are_stacked_too(rng):
    w, x = rng.standard_normal((72, 40), f32), rng.standard_normal((3000, 40, 3), f32)
    mix = functools.partial(nv.einsum, "dc,eci->edi")
    (record,) = nv.explain(mix)(w, x)
    assert record.kernel == NARROW
    assert_product(np.asarray(mix(w, x)), w, x)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("dtype", "precision", "rows", "kernel"),
    [
        (f32, "highest", 16, STACKED),
        (f32, "highest", 9, NARROW),
        (f32, "default", 5, NARROW),
        (bf16, "default", 3, NARROW),
        (bf16, "default", 32, STACKED),
    ],
)
def test_accelerate_takes_thin_matrices_where_they_lie(dtype, precision, rows, kernel):
    mix = nv.accelerate(functools.partial(jnp.einsum, "eci,cd->edi", precision=precision))
    (record,) = nv.explain(mix)(like(30000, 192, rows, dtype=dtype), like(192, 320, dtype=dtype))
    assert record.kernel == kernel
    assert not [note for note in record.notes if "XLA" in note]
    assert record.workspace_bytes <= 4 * 192 * 320


@pytest.mark.parametrize(
    ("problem", "kernel"),
    [
        (make_problem("bf16", 257, 64, 257, batch=(512,)), REALIGNING),
        (make_problem("f16", 785, 785, 64, "nt", batch=(128,)), SHALLOW),
        (make_problem("bf16", 9001, 12002, 40, "tn"), SHALLOW),
    ],
)
def test_unaligned_rows_cross_memory_once(problem, kernel):
    plan = choose_plan(problem, TARGETS["sm_90"])
    assert plan.choice.kernel == kernel
    assert plan.kernel.workspace.size < problem.bytes_of(problem.result) / 100


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_small_shallow_product_is_one_launch(layout):
    plan = choose_plan(make_problem("f16", 1203, 2310, 44, layout), TARGETS["sm_90"])
    assert (plan.choice.kernel, plan.passes_before) == (SHALLOW, ())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_aligned_batch_has_no_such_plan(layout):
    plans = candidates(make_problem("bf16", 48, 200, 64, layout, batch=(512,)), TARGETS["sm_90"])
    assert {x.choice.kernel for x in plans} == {"wgmma", "mma", "direct"}
