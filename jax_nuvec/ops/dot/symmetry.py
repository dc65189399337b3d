"""Finds the products whose accumulators are symmetric or Hermitian."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from jax_nuvec.gemm.cost import estimate
from jax_nuvec.gemm.planner import Constraints, choose_plan
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.ops.base.contraction import Contraction, Labels
from jax_nuvec.ops.dot.folding import Array, Folding
from jax_nuvec.ops.dot.reference import Operands, Product
from jax_nuvec.runtime.device import Device


def _are_copied_alike(sizes: Mapping[int, int], arrays: Operands[Array], folding: Folding) -> bool:
    """Whether two views of one array are still one array, after any copies that XLA makes."""
    a_order, b_order = folding.a.copy, folding.b.copy
    if a_order is None or b_order is None:
        return a_order == b_order

    def axes(array: Array, order: Labels) -> list[tuple[int, int]]:
        return [(sizes[x], array.strides[x]) for x in order]

    is_same_view = axes(arrays.a, a_order) == axes(arrays.b, b_order)
    return is_same_view and arrays.a.conjugated == arrays.b.conjugated


def _keeps_free_axes(problem: Problem, labels: Contraction, sizes: Mapping[int, int]) -> bool:
    """Whether M and N are the two axes of a stated symmetry. `vmap` may have added others."""
    free = [[sizes[x] for x in side] for side in (labels.a_only, labels.b_only)]
    has_own_batch = all(x.own_batch(problem.batch) == problem.batch for x in (problem.a, problem.b))
    return has_own_batch and free == [[problem.m], [problem.n]]


def with_symmetry(
    problem: Problem,
    product: Product,
    sizes: Mapping[int, int],
    arrays: Operands[Array],
    folding: Folding,
    has_one_source: bool,
) -> Problem | None:
    """None if it has none."""
    a, b = problem.a, problem.b
    if not 1 < problem.m == problem.n or problem.gate:
        return None
    is_same_matrix = replace(b, buffer=a.buffer, conjugated=a.conjugated) == a
    if has_one_source and is_same_matrix and _are_copied_alike(sizes, arrays, folding):
        return problem.of_one_array()
    if product.symmetry and _keeps_free_axes(problem, product.contraction, sizes):
        return replace(problem, symmetry=product.symmetry)
    return None


def why_both_triangles(
    symmetric: Problem, general: Problem, device: Device, constraints: Constraints
) -> str | None:
    """A mirrored row has other rows' bits, and slabs cannot cut a triangle."""
    if constraints.batch_invariant:
        return "batch_invariant is set"
    try:
        in_slabs = choose_plan(general, device, constraints)
    except ValueError:
        return None
    if in_slabs.first_slab is None:
        return None
    with contextlib.suppress(ValueError):
        if estimate(choose_plan(symmetric, device, constraints), device) <= estimate(
            in_slabs, device
        ):
            return None
    return "one would not fit the workspace"
