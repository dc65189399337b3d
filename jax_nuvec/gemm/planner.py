"""Lists the plans that can run a problem, and picks the one estimated to be fastest."""

import functools
import itertools
import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jax_nuvec.gemm import tunings
from jax_nuvec.gemm.backends import BACKENDS
from jax_nuvec.gemm.cost import estimate
from jax_nuvec.gemm.embedding import as_real, orientations
from jax_nuvec.gemm.matrix import ceil_div, round_up
from jax_nuvec.gemm.methods import METHODS
from jax_nuvec.gemm.methods.base import Method
from jax_nuvec.gemm.plan import Backend, Choice, Plan
from jax_nuvec.gemm.problem import Output, Problem
from jax_nuvec.gemm.slabs import in_slabs, slabs_like
from jax_nuvec.gemm.tiling import Tile
from jax_nuvec.gemm.workspace import split_along_k, usual_workspace_limit
from jax_nuvec.runtime.device import Device

# The parts of a split K are multiples of this deep, and of the tile's depth. A ragged K is split on
# the device, by PART_GRANULE in kernels/scheduler/matrix.cuh.
_PART_GRANULE = 64
_LONG_SHOT = 1.5


class Constraints(NamedTuple):
    tile: Tile | None = None
    split_k: int | None = None
    batch_invariant: bool = False
    max_workspace_bytes: int | None = None

    @property
    def is_forced(self) -> bool:
        return self.tile is not None or self.split_k is not None

    def require_compatible(self) -> None:
        if self.batch_invariant and (self.split_k or 1) > 1:
            raise ValueError(
                f"split_k={self.split_k} cannot go with batch_invariant=True, which fixes the"
                " order of summation itself"
            )


_FREE = Constraints()


@functools.lru_cache(maxsize=16)
def _oriented(problem: Problem, swapped: bool) -> Problem:
    return as_real(problem.swapped if swapped else problem)


def _may_swap(problem: Problem) -> bool:
    if problem.is_compound or problem.reductions:
        return False
    # Both operands of a ragged K are cut alike, so they may swap to put the f32 one in registers.
    return not problem.groups or (problem.is_ragged_in_k and problem.is_mixed)


def _may_split(problem: Problem) -> bool:
    """The parts of a ragged K take the one batch axis that may follow the groups."""
    if problem.gate or problem.second or problem.quantized or (problem.groups and problem.a.scales):
        return False
    return not problem.groups or (problem.is_ragged_in_k and len(problem.batch) == 1)


def build_plan(choice: Choice, problem: Problem, device: Device) -> Plan | None:
    """None if the choice cannot run the problem on the device, or is not accurate enough."""
    backend, method = BACKENDS.get(choice.kernel), choice.method
    if not (backend and method.serves(problem) and backend.runs(method, device)):
        return None
    is_complex = problem.a.is_complex or problem.b.is_complex
    if choice.swapped not in orientations(problem) or (is_complex and not backend.takes_complex):
        return None
    needs_more = problem.gate or problem.second or problem.gathers
    if (needs_more and not backend.has_every_loader) or (
        problem.groups and not backend.takes_groups
    ):
        return None
    if (choice.swapped and not _may_swap(problem)) or (
        choice.splits > 1 and not _may_split(problem)
    ):
        return None
    return _build_oriented(choice, _oriented(problem, choice.swapped), device)


def _build_oriented(choice: Choice, problem: Problem, device: Device) -> Plan | None:
    granule = math.lcm(_PART_GRANULE, choice.tile.k)
    depth = round_up(ceil_div(problem.k, choice.splits), granule)
    backend = BACKENDS[choice.kernel]
    # The guard's fix-up may change any accumulator later, and its main loops leave no registers.
    is_final = depth >= problem.k and not (problem.reductions and choice.method.is_guarded)
    kernel = backend.build(choice, problem, device) if is_final else None
    if not is_final or (kernel and problem.reductions and not backend.reduces_rows(kernel)):
        # The pass that reduces knows no groups, and cannot quantise.
        if problem.is_ragged_in_m or problem.quantized:
            return None
        kernel = backend.build(choice, split_along_k(problem, depth), device)
    return kernel and Plan(problem, kernel)


def build_within_limit(
    choice: Choice, problem: Problem, device: Device, constraints: Constraints
) -> Plan | None:
    plan, limit = build_plan(choice, problem, device), constraints.max_workspace_bytes

    def build_slab(slab: Problem) -> Plan | None:
        # A smaller slab may have no short wave, or a larger workspace.
        return None if choice.stream_k else _build_oriented(choice, slab, device)

    return plan and in_slabs(plan, device.workspace_limit(limit), build_slab)


def slab_plans(plan: Plan, device: Device) -> Iterator[Plan]:
    """One for each slab, in the order in which they run."""
    if plan.first_slab is None:
        yield plan
        return
    for slab in slabs_like(plan.problem, plan.first_slab):
        built = _build_oriented(plan.choice, slab, device)
        assert built, "no slab is larger than the first"
        yield built


def _ways(
    problem: Problem, device: Device, constraints: Constraints
) -> list[tuple[Backend, Method, bool]]:
    """Kernels and methods, and whether to swap the operands."""
    methods = [method for method in METHODS.values() if method.serves(problem)]
    pairs = [(x, y) for x in BACKENDS.values() for y in methods if x.runs(y, device)]
    swaps = orientations(problem)
    if constraints.batch_invariant:
        # The batch may lie along M or N, so K alone must pick the kernel and the method.
        depth = _oriented(problem, swaps[0]).k
        backend, method = next(pair for pair in pairs if depth in pair[0].invariant_depths)
        keeps_bits = method.is_commutative and not problem.result.is_complex
        return [(backend, method, swapped) for swapped in (swaps if keeps_bits else swaps[:1])]
    if tile := constraints.tile:
        sizes = {(x, y): x.tile_sizes(y) for x, y in pairs if x.tile_sizes}
        forced = next((x for (x, _), legal in sizes.items() if tile.is_among(legal)), pairs[0][0])
        pairs = [(backend, method) for backend, method in pairs if backend is forced]
    return [(*pair, swapped) for swapped in swaps for pair in pairs]


def _splits_to_try(plan: Plan, device: Device) -> set[int]:
    """Enough parts to give every SM a tile, or as many tiles as it can hold."""
    demand = BACKENDS[plan.choice.kernel].demand(plan.kernel, device.rates)
    most = plan.problem.depth // (2 * _PART_GRANULE)
    filling = device.multiprocessors / demand.tiles
    counts = {min(int(filling * share), most) for share in (0.5, 1, min(demand.resident, 4))}
    return {count for count in counts if count > 1}


def candidates(
    problem: Problem, device: Device, constraints: Constraints = _FREE
) -> Iterator[Plan]:
    """Without constraints there is always one, unless the problem is compound."""
    build = functools.partial(
        build_within_limit, problem=problem, device=device, constraints=constraints
    )
    is_free = not (constraints.is_forced or constraints.batch_invariant)
    limit = usual_workspace_limit(problem) if is_free else math.inf
    may_split = not (constraints.split_k or constraints.batch_invariant)
    for backend, method, swapped in _ways(problem, device, constraints):
        oriented = _oriented(problem, swapped)
        for choice in backend.choices(oriented, method, device, constraints.tile):
            choice = choice._replace(swapped=swapped, splits=constraints.split_k or 1)
            if (choice.stream_k and not may_split) or (plan := build(choice)) is None:
                continue
            plans = [plan]
            if may_split and not choice.stream_k:
                split = (build(choice._replace(splits=n)) for n in _splits_to_try(plan, device))
                plans += filter(None, split)
            yield from (plan for plan in plans if plan.kernel.workspace.size <= limit)


def _describe(sizes: Sequence[int]) -> str:
    if isinstance(sizes, range) and len(sizes) > 3:
        return f"a multiple of {sizes.step} up to {sizes[-1]}"
    return " or ".join(map(str, sizes))


def _why_no_plan(problem: Problem, device: Device, constraints: Constraints) -> str:
    product = f"this {problem.m}×{problem.n}×{problem.k} {problem.a.dtype} product"
    unbounded = candidates(problem, device, constraints._replace(max_workspace_bytes=sys.maxsize))
    if sizes := [plan.kernel.workspace.size for plan in unbounded]:
        given = [
            name for name in ("tile", "split_k", "batch_invariant") if getattr(constraints, name)
        ]
        with_options = f"with {' and '.join(given)}, " if given else ""
        return (
            f"{with_options}{product} needs {min(sizes):,} bytes of workspace, and"
            " slabs cannot bring that within max_workspace_bytes="
            f"{device.workspace_limit(constraints.max_workspace_bytes):,}. Raise it with options()."
        )
    backend, method, _ = _ways(problem, device, constraints)[0]
    assert backend.tile_sizes
    m, n, k = map(_describe, backend.tile_sizes(method))
    return (
        f"tile {tuple(constraints.tile or ())} cannot run {product} on the {device.name}: bm must"
        f" be {m}, bn {n} and bk {k}, with room for the accumulators in registers and for the"
        f" stages in {device.shared_bytes} bytes of shared memory. Change `tile` or"
        " NUVEC_CUDA_GEMM_TILES, or leave both unset."
    )


def ranked_plans(problem: Problem, device: Device, constraints: Constraints = _FREE) -> list[Plan]:
    """Fastest first, by estimate."""
    constraints.require_compatible()
    plans = sorted(
        candidates(problem, device, constraints), key=lambda plan: estimate(plan, device)
    )
    if not plans and not problem.is_compound:
        raise ValueError(_why_no_plan(problem, device, constraints))
    return plans


def shortlist(problem: Problem, device: Device, constraints: Constraints, count: int) -> list[Plan]:
    """The plans worth timing, best first. Estimates err most between kinds, so each gets one."""
    ranked = ranked_plans(problem, device, constraints)
    bound = _LONG_SHOT * estimate(ranked[0], device)
    kinds: dict[object, Plan] = {}
    for plan in itertools.takewhile(lambda plan: estimate(plan, device) <= bound, ranked):
        choice = plan.choice
        kinds.setdefault((choice.kernel, choice.method, plan.splits > 1, choice.stream_k), plan)
    distinct = {
        plan.choice._replace(splits=plan.splits): plan for plan in [*kinds.values(), *ranked]
    }
    return list(distinct.values())[:count]


@functools.lru_cache(maxsize=1024)
def choose_plan(problem: Problem, device: Device, constraints: Constraints = _FREE) -> Plan:
    return ranked_plans(problem, device, constraints)[0]


@functools.lru_cache(maxsize=256)
def best_plan(problem: Problem, device: Device, constraints: Constraints) -> Plan | None:
    """As `choose_plan`, for a problem that may have none."""
    plans = candidates(problem, device, constraints)
    return min(plans, key=lambda plan: estimate(plan, device), default=None)


@functools.lru_cache(maxsize=256)
def is_worth_one_kernel(problem: Problem, device: Device, constraints: Constraints) -> bool:
    """Whether a gated kernel is expected to beat two, of which the first writes the gate."""
    if not (plans := ranked_plans(problem, device, constraints)):
        return False
    gate = replace(problem.result, dtype="f32")
    first = Problem(problem.batch, problem.a, problem.b, (Output(gate),), problem.accuracy)
    # The second kernel does not save the gate's pre-activation.
    second = replace(
        problem, gate=None, inputs=(gate, *problem.inputs), outputs=problem.outputs[:2]
    )
    apart = sum(estimate(choose_plan(x, device, constraints), device) for x in (first, second))
    return estimate(plans[0], device) <= apart


def tuned_plan(problem: Problem, device: Device, constraints: Constraints) -> Plan | None:
    """The winner that `autotune` stored, if there is one and nothing is forced."""
    invariant = constraints.batch_invariant
    key = tunings.problem_key(problem, batch_invariant=invariant)
    if constraints.is_forced or not (
        choice := tunings.stored_choice(tunings.device_key(device), key)
    ):
        return None
    plan = build_plan(choice, problem, device)
    ways = _ways(problem, device, constraints)
    if (
        plan
        and (BACKENDS[choice.kernel], choice.method, choice.swapped) in ways
        and not (invariant and (plan.splits > 1 or choice.stream_k))
    ):
        return build_within_limit(choice, problem, device, constraints)
    path = tunings.tunings_path()
    warnings.warn(
        f"jax_nuvec ignores the entry {key!r} in {path}: that plan cannot run this product",
        stacklevel=1,
    )
    return None
