"""The launches that carry out a plan."""

import functools
from dataclasses import replace

from jax_nuvec.gemm.backends import BACKENDS
from jax_nuvec.gemm.plan import Plan
from jax_nuvec.gemm.planner import slab_plans
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Launch, Program


def _launches(plan: Plan, device: Device, overlaps_passes: bool) -> list[Launch]:
    before = (replace(x, is_second=x.is_second and overlaps_passes) for x in plan.passes_before)
    return [
        *(step.launch(device) for step in before),
        BACKENDS[plan.choice.kernel].launch(plan.kernel),
        *(step.launch(device) for step in plan.passes_after),
    ]


@functools.lru_cache(maxsize=256)
def gemm_program(plan: Plan, device: Device, *, overlaps_passes: bool = True) -> Program:
    """Without `overlaps_passes`, no kernel reads anything until the previous one has ended."""
    slabs = list(slab_plans(plan, device))
    steps = tuple(step for slab in slabs for step in _launches(slab, device, overlaps_passes))
    return Program(steps, max(slab.kernel.workspace.size for slab in slabs), plan.overwrites)
