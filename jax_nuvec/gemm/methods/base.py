"""What a method tells the planner and the kernels. Nothing else tests which method it has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax_nuvec.gemm.matrix import Matrix
from jax_nuvec.gemm.passes.repack import repacked
from jax_nuvec.gemm.problem import Accuracy, Problem
from jax_nuvec.gemm.tiling import Tile, TileSizes
from jax_nuvec.gemm.workspace import Workspace
from jax_nuvec.runtime.source import Settings

WGMMA_HEIGHTS, WGMMA_WIDTHS = range(64, 193, 64), range(16, 257, 16)
MMA_SIZES = 16, 32, 64, 128, 256


class StepCost(NamedTuple):
    """Of one step of a wgmma main loop."""

    products: float = 1
    """As a multiple of one plain product's cycles."""
    cycles: float = 0
    """Of other work, for each warpgroup."""
    latency: float = 0


class WgmmaLoop(NamedTuple):
    header: Callable[[bool], str]
    """The main loop's file, given whether A passes through registers."""
    tile_sizes: TileSizes
    type_of_b: str | None = None
    """Of two dtypes, the one that wgmma reads from shared memory. The other must be A's."""
    reads_a_into_registers: Callable[[Matrix], bool] = lambda a: False
    fragment_registers: Callable[[Tile], int] = lambda tile: tile.k
    """That A then takes."""
    cost: Callable[[Any], StepCost] = lambda rates: StepCost()
    accumulator_sets: int = 1
    producer_registers: int = 40
    step_group: int = 1
    """How many stages it takes at a time."""
    staged_copies_of_b: int = 1
    needs_k_major_b: bool = False
    reads_only_k_major: bool = False
    """Whether both operands must lie so, and be aligned, since no pass copies them."""
    widest_promotion: int = 0
    """If not 0, each step's sums are added from other registers, this many columns at most."""
    promotion_cycles: Callable[[Problem, int], float] = lambda problem, wgmma_n: 0
    """For each column of a warpgroup's step."""
    staged_scales: Callable[[Problem, Tile, int], list[int]] = lambda problem, tile, wgmma_n: []
    """For each operand whose scales an assistant warp loads, how many a stage holds."""
    settings: Callable[[Problem, int], Settings] = lambda problem, wgmma_n: {}
    """Those of the main loop that depend on the width of a wgmma."""
    rounds_on_load: bool = False
    """Whether TMA rounds the operands to TF32."""
    keeps_running_sums: bool = False
    """Whether it adds its accumulators, at intervals, to f32 sums in the epilogue's staging."""
    needs_every_warpgroup: bool = False
    """Whether they wait for each other, so that none may skip rows past a ragged group's end."""
    serves_ping_pong: bool = False
    """Whether a warpgroup can take a whole tile, where A does not pass through registers."""
    serves_stream_k: bool = False
    """Whether its accumulators are plain sums of the steps that it is given."""
    has_tf32_fallback: bool = False
    """Whether the consumers end by redoing, with 3×TF32, the tiles that its guard rejects."""


class MmaLoop(NamedTuple):
    header: str
    tile_sizes: TileSizes
    conversion_cycles: Callable[[Any], float] = lambda rates: 0
    """For each fragment that a warp fetches."""
    products: float = 1
    """As a multiple of one plain product's instructions."""
    accumulator_sets: int = 1
    fragment_copies: int = 2
    warp_tile: tuple[int, int] | None = None
    """If the main loop fixes it."""
    takes_half_steps: bool = True
    serves_hopper: Callable[[Tile], bool] = lambda tile: True
    """Whether the planner offers a tile there too, beside wgmma's."""


@dataclass(frozen=True, eq=False, repr=False)
class Method:
    """How the multiplications are done. Every method accumulates in f32."""

    name: str
    """`explain` prints it, and tunings store it."""
    dtypes: tuple[str, ...]
    """Of the operands that it takes."""
    mixed_dtypes: tuple[tuple[str, str], ...] = ()
    """The pairs of two dtypes that it takes, in either order."""
    accuracies: tuple[Accuracy, ...] = tuple(Accuracy)
    """The requests that it meets."""
    wgmma: WgmmaLoop | None = None
    mma: MmaLoop | None = None
    lay_out: Callable[[Problem, int, bool], Workspace] = repacked
    """Its workspace and passes, given the alignment of rows, and whether B must be K-major."""
    is_guarded: bool = False
    """Whether it emulates f32, and so checks every accumulator, even past the result's edge."""
    is_commutative: bool = True
    """Whether swapping the operands keeps a result's bits."""
    decodes: bool = False
    """Whether one operand is a packed weight of another dtype."""

    @property
    def uses_tensor_cores(self) -> bool:
        return bool(self.wgmma or self.mma)

    def serves(self, problem: Problem) -> bool:
        a, b = problem.a.real_dtype, problem.b.real_dtype
        takes_operands = a in self.dtypes if a == b else {a, b} in map(set, self.mixed_dtypes)
        takes_operands &= self.decodes == (problem.a.needs_decoding or problem.b.needs_decoding)
        return takes_operands and problem.accuracy in self.accuracies

    def __repr__(self) -> str:
        return self.name
