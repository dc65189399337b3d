"""Hopper's kernel: persistent and warp-specialised, with loads by TMA."""

from jax_nuvec.gemm.backends.wgmma import choices, cost, launch, plan
from jax_nuvec.gemm.plan import Backend
from jax_nuvec.gemm.tiling import LARGEST_NARROW_INDEX

BACKEND = Backend(
    plan.NAME,
    runs=lambda method, device: bool(method.wgmma) and device.capabilities.has_wgmma,
    choices=choices.choices,
    build=plan.build,
    demand=cost.demand,
    launch=launch.launch,
    tile_sizes=lambda method: plan.loop_of(method).tile_sizes,
    invariant_depths=range(64, LARGEST_NARROW_INDEX + 1),
    has_every_loader=True,
    takes_groups=True,
    mirrors=True,
    takes_padded_rows=True,
    reduces_rows=lambda plan: plan.tile.n % plan.problem.span == 0,
)
