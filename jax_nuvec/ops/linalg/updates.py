"""The products that subtract solved columns from pending ones, and the choice of their plans."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

from jax_nuvec.gemm.cost import estimate
from jax_nuvec.gemm.matrix import Matrix
from jax_nuvec.gemm.plan import Choice, Plan
from jax_nuvec.gemm.planner import Constraints, build_within_limit, candidates
from jax_nuvec.gemm.problem import Output, Problem
from jax_nuvec.gemm.program import gemm_program
from jax_nuvec.ops.linalg.blocks import Step
from jax_nuvec.ops.linalg.system import System
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Address, Launch

# A plan whose kernels are compiled anyway may be this much slower than the best, and a microsecond
# more for so many FLOPs of the average product.
_REUSE_SHARE, _REUSE_US, _FLOPS_PER_REUSE_US = 1.1, 2.0, 2e9
# The planner's rates are of a kernel that follows itself, and here another precedes it.
_COLD_START_US = 2.5


class BlockProduct(Protocol):
    @property
    def blocks(self) -> tuple[Matrix, ...]:
        """In the order of its problem's buffers. Each is as aligned as its whole matrix."""


@dataclass(frozen=True)
class Subtraction:
    """`target = source - result[:, solved] @ triangle[span, solved].T`, in some rows of `span`."""

    system: System
    source: Matrix
    target: Matrix
    rows: range
    solved: range
    span: range
    is_symmetric: bool = False

    @property
    def blocks(self) -> tuple[Matrix, ...]:
        return (
            self.system.result.block(self.rows, self.solved),
            self.system.triangle.block(self.span, self.solved),
            *(x.block(self.rows, self.span) for x in (self.source, self.target)),
        )

    @property
    def problem(self) -> Problem:
        """As if each block began a buffer of its own, so that equal blocks share a plan."""
        a, b, source, target = (replace(x, offset_bytes=0) for x in self.blocks)
        batch, outputs = (self.system.matrices,), (Output(target, "x0 - sum"),)
        problem = Problem(batch, a, b, outputs, inputs=(source,)).numbered()
        return problem.of_one_array() if self.is_symmetric else problem


@dataclass(frozen=True)
class Update(Step):
    product: BlockProduct
    plan: Plan
    workspace: Address

    def microseconds(self, device: Device) -> float:
        return estimate(self.plan, device) + _COLD_START_US

    def launches(self, device: Device, *, is_last: bool) -> list[Launch]:
        starts = [Address(x.buffer, x.offset_bytes) for x in self.product.blocks]
        # Only a kernel that waits is sure to see what this call's earlier kernels have written.
        steps = gemm_program(self.plan, device, overlaps_passes=False).steps
        return [x.relocated([*starts, self.workspace]) for x in steps if isinstance(x, Launch)]

    @property
    def workspace_end(self) -> int:
        return self.workspace.offset + self.plan.kernel.workspace.size


class Planner:
    """Plans a recursion's hundreds of products with few searches, and few kernels to compile."""

    def __init__(self, device: Device, constraints: Constraints, average_flops: float) -> None:
        self._device, self._constraints = device, constraints
        self._slack_us = _REUSE_US + average_flops / _FLOPS_PER_REUSE_US
        self._chosen: dict[object, list[Choice]] = {}
        self._used: dict[Choice, None] = {}

    def _fastest(self, plans: Iterable[Plan]) -> Plan | None:
        return min(plans, key=lambda x: estimate(x, self._device), default=None)

    def plan(self, problem: Problem, workspace_bytes: int, *, overwrites: bool) -> Plan | None:
        """`overwrites` asks for a plan whose result may take its input's memory."""
        constraints = self._constraints._replace(max_workspace_bytes=workspace_bytes)

        def allowed(plans: Iterable[Plan | None]) -> Iterator[Plan]:
            return (x for x in plans if x and (x.may_overwrite or not overwrites))

        def built(choices: Iterable[Choice]) -> Iterator[Plan]:
            return allowed(
                build_within_limit(x, problem, self._device, constraints) for x in choices
            )

        sizes = ((x - 1).bit_length() for x in (problem.m, problem.n))
        kind = *sizes, problem.k, problem.symmetry, overwrites
        if plan := next(built(self._chosen.get(kind, ())), None):
            return plan
        if not (plan := self._fastest(allowed(candidates(problem, self._device, constraints)))):
            return None
        # Under batch_invariant the choice must follow from K alone.
        if plan.choice not in self._used and not constraints.batch_invariant:
            bound = _REUSE_SHARE * estimate(plan, self._device) + self._slack_us
            reused = self._fastest(built(self._used))
            plan = reused if reused and estimate(reused, self._device) <= bound else plan
        self._chosen[kind] = [plan.choice]
        return plan

    def adopt(self, plan: Plan) -> None:
        self._used[plan.choice] = None
