"""A plan: which kernel multiplies a problem, and everything about it that is a choice."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax_nuvec.gemm.demand import Demand
from jax_nuvec.gemm.methods.base import Method
from jax_nuvec.gemm.passes.reduce import Reduce
from jax_nuvec.gemm.passes.reduce_rows import ReduceRows
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import Tile, TileSizes
from jax_nuvec.gemm.workspace import OperandPass, Pass, Workspace
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Launch
from jax_nuvec.runtime.rates import Rates


class Choice(NamedTuple):
    """What the planner decides. The rest follows from this, the problem and the device."""

    kernel: str
    method: Method
    tile: Tile
    swapped: bool = False
    """Whether the kernel computes the transposed product."""
    splits: int = 1
    alignment: int = 1
    """In bytes. An operand whose rows are less aligned is copied first."""
    cluster: int = 1
    """Blocks that share their loads of B."""
    resident: int = 1
    """Blocks of a persistent grid on each SM."""
    k_lanes: int = 1
    """Threads that share a sum."""
    ping_pong: bool = False
    """Whether two warpgroups take whole tiles in turn, to hide their epilogues."""
    stream_k: bool = False
    """Whether every SM takes a share of the K of a short last wave."""


@dataclass(frozen=True)
class KernelPlan:
    choice: Choice
    problem: Problem
    """The kernel's own: swapped as chosen, and with K split into one more batch axis."""
    workspace: Workspace
    device: Device

    @property
    def tile(self) -> Tile:
        return self.choice.tile

    @property
    def method(self) -> Method:
        return self.choice.method

    @property
    def widening(self) -> int:
        """A decomposed operand has several elements for each value."""
        return self.problem.a.item_bytes // self.workspace.a.item_bytes

    @property
    def name(self) -> str:
        """As a profiler shows it."""
        dtypes = dict.fromkeys([self.problem.a.dtype, self.problem.b.dtype])
        words = self.choice.kernel, self.method.name, *dtypes, self.problem.layout
        return f"nuvec_{'_'.join(words)}_{'x'.join(map(str, self.tile))}"

    @property
    def evicts_result_first(self) -> bool:
        """A result that L2 cannot keep should leave it first, and not push the operands out."""
        return self.problem.bytes_of(self.problem.result) > self.device.rates.gpu.l2_bytes


@dataclass(frozen=True)
class Backend:
    """A kernel, as the registry lists it: what it supports, and how it is planned and launched."""

    name: str
    runs: Callable[[Method, Device], bool]
    choices: Callable[[Problem, Method, Device, Tile | None], Iterator[Choice]]
    """Those worth estimating, with the tile if one is forced."""
    build: Callable[[Choice, Problem, Device], KernelPlan | None]
    """None if the kernel cannot run this way."""
    demand: Callable[[Any, Rates], Demand]
    launch: Callable[[Any], Launch]
    tile_sizes: Callable[[Method], TileSizes] | None = None
    """None if a user cannot force its tile."""
    invariant_depths: range = range(0)
    """The K for which it serves `batch_invariant`, with one order of summation for every tile."""
    has_every_loader: bool = False
    """Whether it can load a gate, a second pair of operands, and gathered rows."""
    takes_groups: bool = False
    takes_complex: bool = True
    mirrors: bool = False
    """Whether it computes one triangle of a symmetric result, and not both."""
    takes_unlike_results: bool = True
    """Whether its outputs may have strides of their own."""
    takes_padded_rows: bool = False
    """Whether it repacks only to align rows, so that XLA may pad them instead."""
    reduces_rows: Callable[[Any], bool] = lambda plan: False
    """Whether a plan's warps hold whole spans. Otherwise a pass applies a reducing epilogue."""


@dataclass(frozen=True)
class Plan:
    problem: Problem
    """The caller's, swapped as chosen, and real."""
    kernel: KernelPlan
    first_slab: Problem | None = None
    """What `kernel` is for, if the problem is cut up to bound its workspace."""
    overwrites: tuple[int, ...] = ()
    """For each of the first results, the buffer of an input whose memory it takes."""

    @property
    def may_overwrite(self) -> bool:
        """Whether each result is written once, by the warp that has read its inputs."""
        is_again = any(x.rewrites_results for x in self.kernel.workspace.passes_after)
        is_once = not (is_again or self.problem.symmetry)
        return is_once and self.choice.method.uses_tensor_cores

    @property
    def choice(self) -> Choice:
        return self.kernel.choice

    @property
    def splits(self) -> int:
        return self.kernel.problem.matrices // (self.first_slab or self.problem).matrices

    @property
    def passes_before(self) -> tuple[OperandPass, ...]:
        return self.kernel.workspace.passes_before

    @property
    def passes_after(self) -> tuple[Pass, ...]:
        own = self.kernel.workspace.passes_after
        if not self.kernel.problem.part_depth:
            return own
        last = ReduceRows if self.problem.reductions else Reduce
        return *own, last(self.first_slab or self.problem, self.kernel.problem)
