"""What XLA does with a custom call in a loop that slices its operands or stacks its results.

From jaxlib 0.11.1 on, XLA fuses the call with those slices and updates, so that it reads and writes
the stacks in place. For its own products it copies them.

The XLA of jaxlib 0.11.2 fuses an update even if the result has other readers, and keeps a second
call for them. An optimisation barrier on the result prevents that, and operands are still read in
place. A result with one reader needs none.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jaxlib.version
from jax import lax

from jax_nuvec.runtime import surroundings
from jax_nuvec.runtime.surroundings import Level

_FUSES_SLICES = jaxlib.version.__version_info__ >= (0, 11, 1)
_IS_AFFECTED = jaxlib.version.__version__ == "0.11.2"
_BUFFER_ALIGNMENT = 256


def needs_barriers(count: int) -> list[bool]:
    """For each result of the equation that is being lowered."""
    if not (_IS_AFFECTED and (levels := surroundings.levels())):
        return [False] * count
    all_uses = (list(surroundings.uses(var, levels)) for var in levels[0].eqn.outvars)
    needed = ["unknown" in uses or ("update" in uses and len(uses) > 1) for uses in all_uses]
    return needed if len(needed) == count else [any(needed)] * count


def with_barriers(results: Sequence[jax.Array]) -> list[jax.Array]:
    pairs = zip(results, needs_barriers(len(results)), strict=True)
    return [lax.optimization_barrier(x) if is_cloned else x for x, is_cloned in pairs]


def _may_stay_in_stack(atom: Any) -> bool:
    return _FUSES_SLICES and atom.aval.size * atom.aval.dtype.itemsize % _BUFFER_ALIGNMENT == 0


def is_read_from_stack(atom: Any, levels: Sequence[Level]) -> bool:
    return _may_stay_in_stack(atom) and surroundings.is_sliced_in_loop(atom, levels)


def is_written_to_stack(var: Any, levels: Sequence[Level]) -> bool:
    uses = list(surroundings.uses(var, levels, through_jit=not _IS_AFFECTED))
    return _may_stay_in_stack(var) and uses == ["update"] and surroundings.is_in_loop(levels)
