"""What `explain` says of a factorisation or a solve."""

import math
from collections.abc import Sequence
from typing import Any

from jax_nuvec.ops.base.records import Record
from jax_nuvec.ops.linalg.blocks import Step
from jax_nuvec.ops.linalg.recursion import workspace_bytes
from jax_nuvec.ops.linalg.system import CHOLESKY_SHARE, SOLVE_SHARE, System
from jax_nuvec.ops.linalg.updates import Update
from jax_nuvec.runtime.device import Device


def plain_record(shape: Sequence[int], dtype: str, order: int | None, **facts: Any) -> Record:
    """`shape` is the result's, and `order` that of a solve's triangle."""
    *batch, m, n = shape
    work, k, share = "a triangular solve", order, SOLVE_SHARE
    if order is None:
        work, k, share = "a Cholesky factorisation", n, CHOLESKY_SHARE
    facts["notes"] = work, *facts.get("notes", ())
    return Record(math.prod(batch), m, n, k, dtype, dtype, _share=share, **facts)


def facts_of_steps(
    system: System, steps: Sequence[Step], device: Device, notes: Sequence[str]
) -> dict[str, Any]:
    """The method, the tile and the split are those of the product that takes longest."""
    updates = [x for x in steps if isinstance(x, Update)]
    facts: dict[str, Any] = {"method": "fma", "workspace_bytes": workspace_bytes(steps)}
    notes = [*notes, *["in place"] * system.is_in_place]
    if updates:
        plan = max(updates, key=lambda x: x.microseconds(device)).plan
        facts |= {"method": plan.choice.method.name, "tile": (*plan.choice.tile,)}
        facts["split_k"] = plan.splits
        notes.append(f"{len(updates)} product{'s' * (len(updates) > 1)}")
    return facts | {"notes": tuple(notes)}
