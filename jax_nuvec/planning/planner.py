"""Lists the plans that can run a problem, and picks the one estimated to be fastest."""

import functools
from collections.abc import Iterator

from jax_nuvec.planning.cost import estimate
from jax_nuvec.planning.hopper import hopper_plans, legal_sizes
from jax_nuvec.planning.plan import FmaPlan, Method, Plan, Tile
from jax_nuvec.planning.problem import Accuracy, Problem
from jax_nuvec.runtime.device import Device

# A tile, and each thread's share of it. The guard's repair kernel uses the first.
FMA_TILES = (Tile(128, 64, 16), (8, 8)), (Tile(32, 32, 32), (2, 2)), (Tile(8, 8, 8), (1, 2))


def tensor_core_methods(problem: Problem) -> tuple[Method, ...]:
    if problem.a.dtype != "f32":
        return (Method.NATIVE,)
    return {
        Accuracy.EXACT: (Method.TF32X3, Method.F16X3),
        Accuracy.TF32: (Method.TF32,),
        Accuracy.TF32X3: (Method.TF32X3,),
    }[problem.accuracy]


def candidates(problem: Problem, device: Device, tile: Tile | None = None) -> Iterator[Plan]:
    """Without a `tile` there is always one, since plain FMA runs anything."""
    for oriented in problem, problem.swapped:
        for method in tensor_core_methods(problem):
            yield from hopper_plans(oriented, method, device, tile)
    if tile is None:
        oriented = problem if problem.result.is_row_major else problem.swapped
        yield from (FmaPlan(oriented, *sizes) for sizes in FMA_TILES)


def _describe(sizes: range) -> str:
    if len(sizes) > 3:
        return f"a multiple of {sizes.step} up to {sizes[-1]}"
    return " or ".join(map(str, sizes))


@functools.lru_cache(maxsize=1024)
def choose_plan(problem: Problem, device: Device, tile: Tile | None = None) -> Plan:
    plans = list(candidates(problem, device, tile))
    if not plans and tile:
        method = tensor_core_methods(problem)[0]
        m, n, k = map(_describe, legal_sizes(method))
        raise ValueError(
            f"tile {tuple(tile)} cannot run this {problem.m}×{problem.n}×{problem.k}"
            f" {problem.a.dtype} product on the {device.name}: bm must be {m}, bn {n} and bk {k},"
            f" with room for the sums in registers and for three stages in {device.shared_bytes}"
            " bytes of shared memory. Change `tile` or NUVEC_CUDA_GEMM_TILES, or leave both unset."
        )
    return min(plans, key=lambda plan: estimate(plan, device))
