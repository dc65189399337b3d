"""Problems and plans below the public interface, for tests that must pick the kernel themselves."""

import operator
import random
from dataclasses import replace

import emulation
import jax
import numpy as np
from checks import F32_SUM, ON_GPU, TF32_SUM, assert_close, bf16, c64, f16, f32, normal, widened
from hypothesis import strategies as st

from jax_nuvec.gemm.matrix import Matrix
from jax_nuvec.gemm.methods import METHODS
from jax_nuvec.gemm.plan import Choice
from jax_nuvec.gemm.planner import build_plan, candidates
from jax_nuvec.gemm.problem import Accuracy, Groups, Output, Problem
from jax_nuvec.gemm.program import gemm_program
from jax_nuvec.gemm.tiling import Tile
from jax_nuvec.jaxprs.views import dense_strides
from jax_nuvec.runtime.custom_call import GEMM_TARGET, run_program

DTYPES = {"f16": f16, "bf16": bf16, "f32": f32, "c64": c64}
KINDS = "f16", "bf16", "f32", "tf32"
MIXED_KINDS = "f32*bf16", "bf16*f32", "f32*f16", "f16*f32"
LAYOUTS = "nn", "nt", "tn", "tt"


def _matrix(dtype, batch, rows, columns, *, row_major=True):
    """`batch` has 1 where the matrix is shared."""
    *outer, slow, fast = dense_strides(
        [*batch[::-1], *((rows, columns) if row_major else (columns, rows))]
    )
    strides = (slow, fast) if row_major else (fast, slow)
    return Matrix(dtype, rows, columns, *strides, tuple(outer[::-1]))


def make_problem(kind, m, n, k, layout="nn", *, batch=(1,), shared="", result=None, c=None):
    """The first batch axis shares the operands in `shared`. `c` is "full", "row" or "column".

    A kind such as "f32*bf16" has a dtype for each operand.
    """
    a, _, b = kind.replace("tf32", "f32").partition("*")
    dtype = "f32" if b else a
    own = {side: (1, *batch[1:]) if side in shared else batch for side in "ab"}
    inputs = ()
    if c:
        shape = {"full": (batch, m, n), "row": ((1,) * len(batch), 1, n), "column": (batch, m, 1)}[
            c
        ]
        stored = _matrix(result or dtype, *shape)
        inputs = (Matrix(**{**vars(stored), "rows": m, "columns": n}),)
    return Problem(
        batch,
        _matrix(a, own["a"], m, k, row_major=layout[0] == "n"),
        _matrix(b or a, own["b"], n, k, row_major=layout[1] == "t"),
        (Output(_matrix(result or dtype, batch, m, n), "sum + x0" if c else "sum"),),
        Accuracy.TF32 if kind == "tf32" or b else Accuracy.EXACT,
        inputs,
    ).numbered()


def thin_problem(kind, m, n, k, layout="tn", *, by_columns=True, **more):
    """Matrices that share b. With "tn", and results `by_columns`, it is `eci,cd->edi`."""
    problem = make_problem(kind, m, n, k, layout, shared="b", **more)

    def transposed(x):
        return replace(x, row_stride=1, column_stride=m) if x.is_whole else x

    return problem.with_results(transposed) if by_columns else problem


def make_complex(problem, kinds, *, real_part=False):
    """`kinds` has a word for a and one for b: "r", "c", or "c*" for a conjugate."""
    a, b = (
        x if kind == "r" else replace(x, dtype="c64", conjugated=kind == "c*")
        for x, kind in zip((problem.a, problem.b), kinds.split(), strict=True)
    )
    problem = problem if real_part else problem.with_results(lambda x: replace(x, dtype="c64"))
    return replace(problem, a=a, b=b)


def with_outputs(problem, *expressions):
    outputs = tuple(Output(problem.result, expression) for expression in expressions)
    return replace(problem, outputs=outputs).numbered()


def with_groups(problem, axis):
    """Cuts M or K into as many groups as the first batch axis has, with sizes for each repeat."""
    result, (groups, *repeats) = problem.result, problem.batch
    batch = (1, *repeats) if axis == "m" else problem.batch
    result = _matrix(result.dtype, batch, result.rows, result.columns)
    return replace(problem, outputs=(Output(result),)).with_groups(Groups(axis, groups))


def sizes_up_to(largest):
    """Log-uniform, and aligned about half the time."""
    size = st.integers(0, 1000).map(lambda i: round(largest ** (i / 1000)))
    return size | size.map(lambda n: -(-n // 8) * 8)


@st.composite
def problems(draw, largest):
    m, n, k = (draw(sizes_up_to(largest)) for _ in range(3))
    return make_problem(
        draw(st.sampled_from(KINDS)),
        *(m, n, k),
        draw(st.sampled_from(LAYOUTS)),
        batch=draw(st.sampled_from([(1,), (1,), (3,), (2, 3), (2, 2, 2), (1 + 2**30 // (m * n),)])),
        shared=draw(st.sampled_from(["", "a", "b"])),
        result=draw(st.sampled_from([None, None, "f32", "bf16"])),
        c=draw(st.sampled_from([None, "full", "row", "column"])),
    )


def plan_for(problem, device, kernel, method, tile, **more):
    plan = build_plan(Choice(kernel, METHODS[method], Tile(*tile), **more), problem, device)
    assert plan is not None
    return plan


def crowded(device):
    """With few SMs, a persistent block works through many tiles even of a small product."""
    return replace(device, multiprocessors=4)


def draw_plan(dice, problem, device, constraints, traits=("kernel", "method"), preferred=None):
    """Each combination of traits is as likely as another, however many tiles it has."""
    by_traits, plans = {}, list(candidates(problem, device, constraints))
    for plan in list(filter(preferred, plans)) or plans:
        by_traits.setdefault(operator.attrgetter(*traits)(plan.choice), []).append(plan)
    return dice.choice(dice.choice(list(by_traits.values())))


def view(buffer, problem, matrix):
    """The batch of matrices that the strides pick out of a flat NumPy buffer."""
    strides = *matrix.batch_strides, matrix.row_stride, matrix.column_stride
    shape = *problem.batch, matrix.rows, matrix.columns
    return np.lib.stride_tricks.as_strided(buffer, shape, [s * buffer.itemsize for s in strides])


def values_of(buffers, problem, matrix):
    values = view(widened(buffers[matrix.buffer]), problem, matrix)
    return values.conj() if matrix.conjugated else values


def elements(problem, matrix):
    return problem.bytes_of(matrix) // matrix.item_bytes


def random_buffers(rng, problem):
    return [
        normal(rng, elements(problem, x), c64)
        if x.is_complex
        else rng.standard_normal(elements(problem, x), np.float32).astype(DTYPES[x.dtype])
        for x in problem.operands
    ]


def run_all(problem, program, buffers):
    likes = [
        jax.ShapeDtypeStruct((elements(problem, x),), DTYPES[x.dtype]) for x in problem.results
    ]
    return [view(x, problem, problem.result) for x in run_flat(program, buffers, likes)]


def run_flat(program, buffers, likes):
    if ON_GPU:
        results = jax.jit(lambda *xs: run_program(GEMM_TARGET, program, xs, likes))(*buffers)
    else:
        results = emulation.run_program(program, buffers, likes)
    return list(map(np.asarray, results))


def run(problem, program, buffers):
    (result,) = run_all(problem, program, buffers)
    return result


_CLEAN_TILES = {
    "3xtf32": "!__any_sync(ALL_LANES, needs_fix_up)",
    "wgmma_3xf16": "!any_consumer(guard.has_rejected)",
}


def without_last_kernel(program):
    """So 3xf16's guard has only its TF32 fallback on wgmma, and nothing on mma."""
    return replace(
        program, steps=tuple(x for x in program.steps if x.kernel.name != "nuvec_fix_up")
    )


def without_fix_up(program):
    def unguarded(step):
        source = step.kernel.source
        for method, is_clean in _CLEAN_TILES.items():
            assert is_clean in source or method not in step.kernel.name
            source = source.replace(is_clean, "true")
        return replace(step, kernel=replace(step.kernel, source=source))

    names = [step.kernel.name for step in program.steps]
    assert ("nuvec_fix_up" in names) == any("3xf16" in name for name in names)
    return replace(program, steps=tuple(map(unguarded, without_last_kernel(program).steps)))


def tolerance_of(plan):
    return {"tf32": TF32_SUM, "2xbf16": F32_SUM + 2.0**-16}.get(plan.choice.method.name, F32_SUM)


def assert_plan_is_right(problem, plan, device, rng):
    program = gemm_program(plan, device)
    assert_program_is_right(problem, plan, program, rng)
    if not ON_GPU and plan.choice.method.is_guarded:
        # The emulator shows a fault as NaN, which the guard would quietly fix up.
        assert_program_is_right(problem, plan, without_fix_up(program), rng)


def assert_program_is_right(problem, plan, program, rng):
    buffers = random_buffers(rng, problem)
    a, b, *inputs = (values_of(buffers, problem, x) for x in problem.operands)
    expected = a @ b.swapaxes(-1, -2) + sum(inputs)
    expected = expected if problem.result.is_complex else expected.real
    magnitude = abs(a) @ abs(b).swapaxes(-1, -2) + sum(map(abs, inputs))
    tolerance = tolerance_of(plan)
    if problem.symmetry and problem.a.item_bytes == 2:
        # A diagonal's terms are all positive, so the tensor cores' truncations add up.
        tolerance += problem.k * 2.0**-27
    assert_close(run(problem, program, buffers), expected, magnitude, tolerance)


# As CUDA and as Python. Each reads `sum` and the other values with its own weights.
OUTPUTS = "sum + x0 - 2 * x1", "x0 - sum", "x1 + x0"


def with_inputs(problem, *others):
    return replace(problem, inputs=tuple(x.inputs[0] for x in others))


def assert_outputs_are_right(problem, plan, device, rng):
    buffers = random_buffers(rng, problem)
    a, *others = (values_of(buffers, problem, x) for x in problem.operands)
    weights, inputs = others[: len(problem.weights)], others[len(problem.weights) :]
    values = [*(a @ b.mT for b in weights), *inputs]
    magnitude = 2 * (sum(abs(a) @ abs(b).mT for b in weights) + sum(map(abs, inputs)))
    names = dict(zip(["sum", "x0", "x1"], values, strict=False))
    tolerance = TF32_SUM if problem.a.dtype == "f32" else F32_SUM
    results = run_all(problem, gemm_program(plan, device), buffers)
    for result, output in zip(results, problem.outputs, strict=True):
        expected = np.broadcast_to(eval(output.expression, {}, names), result.shape)
        assert_close(result, expected, magnitude, tolerance)


def assert_a_drawn_plan_is_right(draw, seed, card, rng):
    """`draw(dice, card)` gives a problem, a plan or None, and a device. The first plan runs."""
    dice = random.Random(seed)
    problem, plan, device = next(x for x in iter(lambda: draw(dice, card), None) if x[1])
    print(problem, plan.choice)
    assert_outputs_are_right(problem, plan, device, rng)
