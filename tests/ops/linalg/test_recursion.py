"""The steps of large systems: what they read and write, and their memory and kernels."""

import functools
import re
from dataclasses import replace

import jax
import pytest
from checks import like

import jax_nuvec as nv
from jax_nuvec.gemm.matrix import Matrix
from jax_nuvec.gemm.planner import Constraints
from jax_nuvec.ops.linalg.blocks import Factor, Substitute
from jax_nuvec.ops.linalg.recursion import program_of, steps_of, workspace_bytes
from jax_nuvec.ops.linalg.system import System
from jax_nuvec.ops.linalg.updates import Update
from jax_nuvec.runtime.device import TARGETS

H100 = TARGETS["sm_90"]
pytestmark = pytest.mark.usefixtures("hopper")


def dense(rows, columns, buffer, dtype="f32"):
    return Matrix(dtype, rows, columns, columns, 1, (0,), buffer)


def factorisation(n, dtype="f32", **rest):
    return replace(System.of_cholesky(1, dense(n, n, 0, dtype), dense(n, n, 1, dtype)), **rest)


def solve(n, sides, **rest):
    given, result = (dense(n, sides, buffer).transposed for buffer in (0, 2))
    return System(1, given, dense(n, n, 1), result, **rest)


class Memory:
    """Follows what each run of a block's width holds, without any arithmetic.

    A run is its row and block of columns in the result, and how many columns were subtracted.
    """

    def __init__(self, system, steps):
        self.system, self.held, self.size = system, {}, workspace_bytes(steps)
        self.write(system.given, range(system.result.rows), range(system.order), 0)

    def places(self, matrix, rows, columns):
        """Some of each block's rows stand for all."""
        system, step = self.system, self.system.block_order
        buffer = system.result.buffer if system.lies_in_result(matrix) else matrix.buffer
        for row in rows[::step]:
            for column in (x for x in columns[::step] if x <= row or not system.is_cholesky):
                element = matrix.block(range(row, row + 1), range(column, column + 1))
                yield (buffer, element.offset_bytes), (row, column)

    def write(self, matrix, rows, columns, progress):
        self.held |= {x: (y, progress) for x, y in self.places(matrix, rows, columns)}

    def progress(self, matrix, rows, columns):
        found = [(self.held[x], y) for x, y in self.places(matrix, rows, columns)]
        assert all(held[0] == wanted for held, wanted in found)
        (progress,) = {held[1] for held, _ in found}
        return progress

    def clobber(self, start, end):
        buffer = self.system.workspace_buffer
        self.held = {
            x: y for x, y in self.held.items() if x[0] != buffer or not start <= x[1] < end
        }


def follow(system, steps):
    memory, result = Memory(system, steps), system.result
    for step in steps:
        if isinstance(step, Update):
            x = step.product
            memory.clobber(step.workspace.offset, step.workspace_end)
            assert memory.progress(result, x.rows, x.solved) == "solved"
            before = memory.progress(x.source, x.rows, x.span)
            is_in_place = system.lies_in_result(x.source) and x.target == result
            assert step.plan.may_overwrite or not is_in_place
            memory.write(x.target, x.rows, x.span, before + len(x.solved))
        elif isinstance(step, Factor | Substitute):
            span = step.span
            rows = span if isinstance(step, Factor) else step.rows
            earlier = span.start if system.is_lower else system.order - span.stop
            assert memory.progress(step.pending, rows, span) == earlier
            memory.write(result, rows, span, "solved")
    assert memory.progress(result, range(result.rows), range(system.order)) == "solved"


SYSTEMS = {
    "a factorisation": factorisation(5000),
    "a complex one in place": factorisation(2500, "c64", is_in_place=True),
    "a solve": solve(8192, 4096),
    "backwards in place": solve(4500, 4500, is_lower=False, is_in_place=True),
}


@pytest.mark.parametrize("system", SYSTEMS.values(), ids=SYSTEMS)
def test_each_block_has_every_earlier_column_subtracted_once(system):
    steps = steps_of(system, H100, Constraints())
    targets = {x.product.target.buffer for x in steps if isinstance(x, Update)}
    assert targets == {system.result.buffer, system.workspace_buffer}
    follow(system, steps)
    assert workspace_bytes(steps) <= system.triangle.bytes_in((1,))


@pytest.mark.parametrize("limit", [0, 3_000_000])
def test_with_little_workspace_the_products_overwrite(limit):
    system = factorisation(2048, is_in_place=True)
    steps = steps_of(system, H100, Constraints(max_workspace_bytes=limit))
    follow(system, steps)
    assert workspace_bytes(steps) <= limit


def test_a_symmetric_product_that_does_not_fit_is_cut_into_strips():
    system = factorisation(8192)
    steps = steps_of(system, H100, Constraints(max_workspace_bytes=48 << 20))
    follow(system, steps)
    widest = [x.product for x in steps if isinstance(x, Update) and x.plan.problem.k == 4096]
    assert [x.is_symmetric for x in widest] == [True, False, True]


def test_a_vector_needs_one_product_kernel_for_each_level():
    given, result = (Matrix("f32", 1, 8192, 0, 1, (0,), buffer) for buffer in (0, 2))
    system = System(1, given, dense(8192, 8192, 1), result)
    assert len(program_of(system, steps_of(system, H100, Constraints()), H100).kernels) == 6 + 2


def test_the_largest_factorisation_has_few_kernels_and_wastes_little():
    system = factorisation(32768, is_in_place=True)
    steps = steps_of(system, H100, Constraints())
    program = program_of(system, steps, H100)
    assert len(program.kernels) <= 20
    assert len(program.steps) <= 1000
    assert program.workspace_bytes <= 0.51 * system.result.bytes_in((1,))
    problems = [x.plan.problem for x in steps if isinstance(x, Update)]
    assert sum(x.m * x.n * x.k * (1 if x.symmetry else 2) for x in problems) <= 1.01 * system.flops


def test_batch_invariance_fixes_each_products_method():
    def methods(sides):
        steps = steps_of(solve(1500, sides), H100, Constraints(batch_invariant=True))
        plans = [x.plan for x in steps if isinstance(x, Update)]
        return [(x.choice.kernel, x.choice.method, x.splits) for x in plans]

    assert methods(1) == methods(4096)


def test_a_tile_that_no_product_can_have_is_reported():
    with nv.options(tile=(8, 8, 8)):
        (record,) = nv.explain(nv.linalg.cholesky)(like(300, 300))
    assert "no plan of its products has the tile (8, 8, 8)" in record.reason


@pytest.mark.parametrize(
    ("given", "is_in_place"),
    [(lambda x: x, False), (lambda x: -x, True), (lambda x: (-x).T, False)],
    ids=["an argument", "a temporary", "transposed"],
)
def test_only_a_temporary_is_overwritten(given, is_in_place):
    cholesky = functools.partial(nv.linalg.cholesky, symmetrize_input=False)
    (record,) = nv.explain(lambda a: cholesky(given(a)))(like(300, 300))
    assert ("in place" in record.notes) == is_in_place


def test_views_are_read_without_a_copy():
    def program(a, b):
        return nv.linalg.solve_triangular(a.conj().T, b.T, trans="T")

    traced = jax.jit(program).trace(like(20, 20, dtype="c8"), like(9, 20, dtype="c8"))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert re.search(r"call @launch\w*\(%arg\d, %arg\d\)", text)
    assert "nuvec_linalg" in text
