"""A complex product as one real product, which is what the kernels compute.

With `a`'s parts side by side along K, and each value of `b` as the block [[re, -im], [im, re]], the
real product holds the result's parts side by side along N. A real `a` needs only the block's first
column, and a real result only its first row.
"""

from dataclasses import replace

from jax_nuvec.gemm.matrix import Embedding, Matrix
from jax_nuvec.gemm.problem import Problem


def orientations(problem: Problem) -> tuple[bool, ...]:
    """Whether to swap the operands. The parts of a complex result come from `b`."""
    if problem.a.is_complex == problem.b.is_complex:
        return False, True
    return (problem.a.is_complex,)


def as_real(problem: Problem) -> Problem:
    a, b = problem.a, problem.b
    if not b.is_complex:
        return problem
    along_k = 2 if a.is_complex else 1
    if a.is_complex:
        a = a.embedded(Embedding(1, 2))
    if not problem.result.is_complex:
        b = replace(b, conjugated=not b.conjugated).embedded(Embedding(1, 2))
        return replace(problem, a=a, b=b)
    in_parts = problem.with_results(lambda x: x.embedded(Embedding(1, 2)))
    return replace(in_parts, a=a, b=b.embedded(Embedding(2, along_k)))


def first_rows(block_rows: Matrix) -> Matrix:
    """Of the blocks that embed a complex `b`, the first rows: its conjugate, embedded as `a` is."""
    return replace(block_rows.as_complex, conjugated=not block_rows.conjugated).embedded(
        Embedding(1, 2)
    )


def rows_of_b_for_a(problem: Problem, copy_of_b: Matrix) -> Matrix | None:
    """If `a` is `b`, or every other row of it, one copy serves both."""
    if problem.a == problem.b:
        return copy_of_b
    if problem.b.embedding == (2, 2) and problem.a == first_rows(problem.b):
        return replace(copy_of_b, rows=problem.m, row_stride=2 * copy_of_b.row_stride)
    return None
