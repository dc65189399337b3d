"""Epilogues that reduce along rows, in the kernels and in the pass that follows the others."""

import random
from dataclasses import replace

import emulation
import jax
import numpy as np
import pytest
from checks import F32_SUM, ON_GPU, assert_close
from emulation.plugin import runs_kernels, slow_to_emulate
from problems import (
    DTYPES,
    LAYOUTS,
    crowded,
    elements,
    make_problem,
    plan_for,
    random_buffers,
    tolerance_of,
    values_of,
    view,
    with_outputs,
)

from jax_nuvec.gemm.matrix import Matrix, ceil_div
from jax_nuvec.gemm.planner import Constraints, candidates, choose_plan
from jax_nuvec.gemm.problem import Reduction
from jax_nuvec.gemm.program import gemm_program
from jax_nuvec.runtime.custom_call import GEMM_TARGET, run_program

pytestmark = runs_kernels


def reducing(problem, span, outputs, *reductions):
    """Each reduction is an expression, and whether it is a maximum."""
    spans = ceil_div(problem.n, span)
    matrix = Matrix("f32", problem.m, spans, 1, problem.m, (spans * problem.m,))
    reduced = tuple(Reduction(matrix, *x) for x in reductions)
    return replace(with_outputs(problem, *outputs), reductions=reduced, span=span).numbered()


def run_sinks(problem, plan, device, buffers):
    program, matrices = gemm_program(plan, device), [x.matrix for x in problem.sinks]
    likes = [jax.ShapeDtypeStruct((elements(problem, x),), DTYPES[x.dtype]) for x in matrices]
    if ON_GPU:
        results = jax.jit(lambda *xs: run_program(GEMM_TARGET, program, xs, likes))(*buffers)
    else:
        results = emulation.run_program(program, buffers, likes)
    return [view(np.asarray(x), problem, y) for x, y in zip(results, matrices, strict=True)]


def assert_sinks_are_right(problem, plan, device, buffers):
    a, b, *inputs = (values_of(buffers, problem, x) for x in problem.operands)
    names = {"sum": a @ b.mT, "column_index": np.arange(problem.n), "f32": np.float64}
    names |= {f"x{i}": x for i, x in enumerate(inputs)}
    starts, size = np.arange(0, problem.n, problem.span), abs(a) @ abs(b).mT + sum(map(abs, inputs))
    size = 2 * np.maximum.reduceat(size, starts, -1) + 5
    expected = []
    for i, (_, expression, is_maximum) in enumerate(problem.reductions):
        join = np.maximum if is_maximum else np.add
        names[f"r{i}"] = (reduced := join.reduceat(eval(expression, names), starts, -1)).repeat(
            problem.span, -1
        )[..., : problem.n]
        expected.append((reduced, size * (1 if is_maximum else problem.span)))
    of_columns = size.repeat(problem.span, -1)[..., : problem.n]
    expected[:0] = [(eval(x.expression, names), of_columns) for x in problem.outputs]
    for actual, wanted in zip(run_sinks(problem, plan, device, buffers), expected, strict=True):
        assert_close(actual, *wanted, tolerance_of(plan) + F32_SUM)


def last_pass(plan):
    return type(plan.passes_after[-1]).__name__ if plan.passes_after else None


@pytest.mark.parametrize(
    "seed", [x if x < 12 else pytest.param(x, marks=slow_to_emulate) for x in range(96)]
)
def test_random_plans(device, rng, seed):
    dice, device, is_fused = random.Random(seed), crowded(device), seed % 3 > 0
    m, n, k = dice.randint(1, 400), dice.randint(130, 500), dice.randint(1, 300)
    n = dice.choice([n, n // 8 * 8, n // 128 * 128])
    kind = dice.choice(["bf16", "f16", "tf32"] if is_fused else ["bf16", "f32", "f32"])
    how = {"batch": dice.choice([(1,), (2,)]), "c": dice.choice(["full", "row", "column"])}
    problem = make_problem(kind, m, n, k, dice.choice(LAYOUTS), **how)
    epilogue = dice.choice(
        [
            (["sum - r0"], ("sum + x0", True), ("sum - r0 + f32(column_index % 5)", False)),
            (["sum + x0", "x0"], ("sum - x0", False), ("-sum", True)),
            ([], ("sum", True), ("x0 + r0", False)),
        ]
    )
    problem = reducing(
        problem, 64 if device.architecture < 90 else dice.choice([64, 128]), *epilogue
    )
    constraints = Constraints(split_k=1 if is_fused else dice.choice([1, 3]))
    plans = {}
    for plan in candidates(problem, device, constraints):
        if (last_pass(plan) != "ReduceRows") == is_fused:
            plans.setdefault(plan.choice[:2] + plan.choice[-1:], []).append(plan)
    plan = dice.choice(dice.choice(list(plans.values())))
    print(problem, plan.choice)
    assert_sinks_are_right(problem, plan, device, random_buffers(rng, problem))


def test_the_order_of_a_sum_is_the_same_in_every_kernel_and_in_the_pass(h100, rng):
    """With one term in each accumulator, only the reduction could differ."""
    problem = reducing(make_problem("bf16", 300, 328, 1), 64, [], ("sum * 1.1f", False))
    buffers = random_buffers(rng, problem)
    plans = [
        plan_for(problem, crowded(h100), "wgmma", "native", (128, 128, 64), ping_pong=True),
        plan_for(problem, h100, "mma", "native", (128, 128, 32)),
        plan_for(problem, h100, "outer", "fma", (64, 128, 1)),
    ]
    assert list(map(last_pass, plans)) == [None, None, "ReduceRows"]
    first, *others = (run_sinks(problem, x, x.kernel.device, buffers)[0] for x in plans)
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_reductions_follow_the_guards_fix_up(h100, rng):
    problem = reducing(make_problem("f32", 70, 130, 64, "nt"), 128, [], ("sum", True))
    plan = plan_for(problem, h100, "wgmma", "3xf16", (64, 128, 32))
    a, b = (abs(x) for x in random_buffers(rng, problem))
    # f16 parts lose the row's other values beside this one, which b then cancels.
    a[3 * 64], b[::64] = 2.0**60, 0
    (maxima,) = run_sinks(problem, plan, h100, [a, b])
    product = a.reshape(70, 64).astype(float) @ b.reshape(130, 64).T
    expected = np.maximum.reduceat(product, [0, 128], 1)
    assert_close(maxima[0], expected, expected)


def test_a_maximum_and_a_sum_keep_a_nan_in_their_own_span(device, rng):
    problem = reducing(
        make_problem("bf16", 64, 256, 64, "nt"), 64, [], ("sum", True), ("sum", False)
    )
    a, b = random_buffers(rng, problem)
    b[70 * 64] = np.nan
    for reduced in run_sinks(problem, choose_plan(problem, device), device, [a, b]):
        np.testing.assert_array_equal(np.isnan(reduced[0]), np.tile(np.arange(4) == 1, (64, 1)))


def test_slabs_cut_only_the_rows(device, rng):
    problem = make_problem("f32", 700, 600, 16)
    problem = reducing(problem, 64, ["sum"], ("sum + f32(column_index % 7)", False))
    plan = choose_plan(problem, device, Constraints(max_workspace_bytes=700_000))
    assert (plan.first_slab.m, plan.first_slab.n) == (256, 600)
    assert_sinks_are_right(problem, plan, device, random_buffers(rng, problem))
