"""Cuts a product into slabs along its batch axes, M and N, which take turns with one workspace."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from jax_nuvec.gemm.matrix import Matrix, ceil_div, round_up
from jax_nuvec.gemm.plan import Plan
from jax_nuvec.gemm.problem import Problem

# Each slab adds its launches to the custom call.
_MOST_SLABS = 256
# Slabs of M and N start on a cache line, and hold whole tiles.
_GRANULE = 256

Extents = tuple[int, ...]
"""Along the batch axes, M and N."""


def _extents(problem: Problem) -> Extents:
    return *problem.batch, problem.m, problem.n


def _slab(problem: Problem, starts: Extents, sizes: Extents) -> Problem:
    (*first_matrix, first_m, first_n), (*batch, m, n) = starts, sizes

    def part(matrix: Matrix, row: int, rows: int, column: int, columns: int) -> Matrix:
        return matrix.block(range(row, row + rows), range(column, column + columns), first_matrix)

    reduced = (
        x._replace(matrix=part(x.matrix, first_m, m, 0, x.matrix.columns))
        for x in problem.reductions
    )
    return replace(
        problem.with_results(lambda x: part(x, first_m, m, first_n, n)),
        reductions=tuple(reduced),
        batch=tuple(batch),
        a=part(problem.a, first_m, m, 0, problem.k),
        b=part(problem.b, first_n, n, 0, problem.k),
        gate=problem.gate and part(problem.gate, first_n, n, 0, problem.k),
    )


def count_slabs(problem: Problem, first: Problem) -> int:
    return math.prod(map(ceil_div, _extents(problem), _extents(first)))


def slabs_like(problem: Problem, first: Problem) -> Iterator[Problem]:
    """They cover the problem. Those at its far edges may be smaller than the first."""
    whole, sizes = _extents(problem), _extents(first)
    for starts in itertools.product(*map(range, itertools.repeat(0), whole, sizes)):
        left = (end - start for start, end in zip(starts, whole, strict=True))
        yield _slab(problem, starts, tuple(map(min, sizes, left)))


def _last_slab(problem: Problem, first: Problem) -> Problem:
    whole = _extents(problem)
    sizes = tuple((end - 1) % size + 1 for end, size in zip(whole, _extents(first), strict=True))
    return _slab(problem, tuple(end - x for end, x in zip(whole, sizes, strict=True)), sizes)


def _halves(slab: Problem) -> Iterator[Problem]:
    """The first half along each axis that can still be cut."""
    if slab.second or slab.gathers or slab.a.scales or slab.a.packed or slab.b.packed:
        return
    sizes = _extents(slab)
    # Group offsets are known only at run time, so batch axes and a ragged M cannot be cut.
    first_axis = len(slab.batch) if slab.groups else 0
    if slab.is_ragged_in_m:
        first_axis += 1
    # A slab of a symmetric result would have its mirror image in another.
    end = len(slab.batch) if slab.symmetry else len(sizes)
    # A reducing epilogue counts its columns from the first.
    end -= bool(slab.reductions)
    for axis, size in enumerate(sizes[first_axis:end], first_axis):
        half = round_up(ceil_div(size, 2), 1 if axis < len(slab.batch) else _GRANULE)
        if half < size:
            yield _slab(slab, (0,) * len(sizes), (*sizes[:axis], half, *sizes[axis + 1 :]))


def in_slabs(plan: Plan, limit: int, build: Callable[[Problem], Plan | None]) -> Plan | None:
    """The plan, cut until its workspace is within the limit. `build` plans a slab alike."""
    first = plan
    while first.kernel.workspace.size > limit:
        halves = filter(None, map(build, _halves(first.problem)))
        half = min(halves, key=lambda half: half.kernel.workspace.size, default=None)
        if half is None or count_slabs(plan.problem, half.problem) > _MOST_SLABS:
            return None
        first = half
    if first is plan:
        return plan
    # The last slab may be too narrow for a choice that needs aligned rows.
    fits = build(_last_slab(plan.problem, first.problem))
    return fits and Plan(plan.problem, first.kernel, first.problem)
