"""Keeps fewer residuals between a forward and a backward `scan`, or `jit`.

JAX saves every value that a derivative reads. Within one program XLA recomputes the element-wise
ones as it fuses them, but a loop must stack them all, and a jit hides them from our epilogues.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from jax_nuvec.jaxprs.calls import Call
from jax_nuvec.transforms.accelerate.residuals.choice import choose_recomputed, size_of
from jax_nuvec.transforms.accelerate.residuals.fp8_operands import (
    Shared,
    shared_operands,
    with_marks,
)
from jax_nuvec.transforms.accelerate.residuals.pairs import with_pairs_divided
from jax_nuvec.transforms.accelerate.residuals.partition import Passes, without_unread
from jax_nuvec.transforms.accelerate.residuals.recomputable import pinned, recomputable, variables
from jax_nuvec.transforms.accelerate.rules import Rules


def _interleaved(recomputed: Sequence[JaxprEqn], eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Each value is recomputed just before it is first read, so that few are live at once."""
    first = {x: i for i, eqn in reversed(list(enumerate(eqns))) for x in variables(eqn.invars)}
    for eqn in reversed(recomputed):
        place = first.setdefault(eqn.outvars[0], len(eqns))
        first |= {x: min(place, first.get(x, place)) for x in variables(eqn.invars)}
    placed = [*((first[eqn.outvars[0]], eqn) for eqn in recomputed), *enumerate(eqns)]
    return [eqn for _, eqn in sorted(placed, key=lambda pair: pair[0])]


def _recomputing(passes: Passes, shared: Sequence[Shared] = ()) -> Passes:
    before, after = passes.forward.eqns, passes.backward
    # A cut that left out the shared operands would save a ReLU's mask, which no epilogue can read.
    cheap, needed = recomputable(before), passes.saved | dict.fromkeys(x.source for x in shared)
    again = choose_recomputed(before, cheap, needed, pinned(after), passes.in_memory)
    after = without_unread(_interleaved(again, after), passes.results, cheap)
    return passes._replace(backward=after)


class _FewestBytes(NamedTuple):
    rules: tuple[Rules, ...]
    """Of the forward and the backward body, if they are to share FP8 copies."""

    @property
    def shares_operands(self) -> bool:
        return bool(self.rules)

    def inside(self, forward: Call, backward: Call) -> "_FewestBytes":
        calls = zip(self.rules, (forward, backward), strict=False)
        return _FewestBytes(tuple(rules.inside(call.eqn, (), ()) for rules, call in calls))

    def divide(self, passes: Passes) -> Passes | None:
        if self.rules:
            passes, shared = shared_operands(passes, *self.rules)
            if shared or passes.has_changed:
                return with_marks(_recomputing(passes, shared), shared)
        passes, so_far = _recomputing(passes), passes.residual_bytes
        written = sum(map(size_of, passes.residuals))
        kept = sum(passes.in_memory.get(x, 0) for x in passes.saved)
        return passes if (written + kept, written) < (so_far, so_far) else None


def with_fewer_residuals(jaxpr: Jaxpr, rules: Rules | None = None) -> Jaxpr:
    """Only its equations change. Returns the jaxpr itself if nothing is saved."""
    sharing = (rules, rules) if rules and rules.shares_copies else ()
    return with_pairs_divided(jaxpr, _FewestBytes(sharing))
