"""Divides the work between the bodies of a forward and a backward call anew."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_nuvec.jaxprs.calls import Call
from jax_nuvec.jaxprs.inlining import copied, substituted
from jax_nuvec.transforms.accelerate.residuals.choice import size_of
from jax_nuvec.transforms.accelerate.residuals.recomputable import recomputable, variables


class Wiring(NamedTuple):
    """A place counts the forward body's arguments, and then its results."""

    sources: tuple[int | None, ...]
    """For each argument of the backward body, the place that has the same value."""
    residuals: frozenset[int]
    """The results that only the backward body reads."""
    offered: tuple[tuple[int, int], ...]
    """The other places that it could read, with the bytes that keeping each one would add."""
    consts: int
    """How many arguments of the forward body are a scan's constants."""


class Partition(NamedTuple):
    forward: Any
    """It returns its other results, and then the new residuals."""
    backward: Any
    """It takes `leading`, its arguments other than the old residuals, and `trailing`."""
    leading: list[int]
    """Places in the new forward body."""
    trailing: list[int]


class Program(NamedTuple):
    eqns: Sequence[JaxprEqn]
    results: Collection[Var]
    kept: Collection[Var]
    """The values that are in memory to the end, whoever reads them."""
    boundary: int | None = None
    """Where the backward body starts, if these are two bodies, one after the other."""


class Passes(NamedTuple):
    """Two bodies, of which the backward one reads the forward one's own variables."""

    forward: Jaxpr
    backward: Sequence[JaxprEqn]
    results: Sequence[Any]
    """The backward body's."""
    own: set[Var]
    """The backward body's arguments that the forward body does not have."""
    in_memory: dict[Var, int]
    """The values that need not be written, with the bytes that it takes to keep them."""
    residual_bytes: int
    """As the bodies were given."""
    has_changed: bool = False

    @property
    def saved(self) -> dict[Var, None]:
        """What the backward body reads of the forward one."""
        made = self.own.union(*(eqn.outvars for eqn in self.backward))
        read = variables([*(x for eqn in self.backward for x in eqn.invars), *self.results])
        return dict.fromkeys(x for x in read if x not in made)

    @property
    def residuals(self) -> list[Var]:
        return [x for x in self.saved if x not in self.in_memory]

    def with_equations(self, forward: Sequence[JaxprEqn], backward: Sequence[JaxprEqn]) -> "Passes":
        return self._replace(forward=self.forward.replace(eqns=list(forward)), backward=backward)


class Divider(Protocol):
    """Equal dividers share their results."""

    @property
    def shares_operands(self) -> bool:
        """Whether it has work in a pair that has no residuals."""

    def inside(self, forward: Call, backward: Call) -> "Divider":
        """For the bodies of a pair."""

    def divide(self, passes: Passes) -> Passes | None:
        """None keeps the pair as it was, with the pairs inside it."""


def without_unread(
    eqns: Sequence[JaxprEqn], results: Sequence[Any], cheap: Collection[Var]
) -> list[JaxprEqn]:
    read, kept = set(variables(results)), []
    for eqn in reversed(eqns):
        if not eqn.outvars or eqn.outvars[0] in read or eqn.outvars[0] not in cheap:
            kept.append(eqn)
            read.update(variables(eqn.invars))
    return kept[::-1]


def _renamed(
    eqns: Sequence[JaxprEqn], names: dict[Var, Any], cheap: Collection[Var]
) -> Iterator[JaxprEqn]:
    """A second `checkpoint_name` would make a policy save the value twice, so it is left out."""
    for eqn in eqns:
        if eqn.primitive.name == "name" and eqn.outvars[0] in cheap:
            (names[eqn.outvars[0]],) = substituted(eqn.invars, names)
        else:
            yield copied(eqn, names)


def repartitioned(
    forward: Jaxpr,
    backward: Jaxpr,
    wiring: Wiring,
    divider: Divider,
    enter: Callable[[Program, Divider], Sequence[JaxprEqn]],
) -> Partition | None:
    """`enter` does the same for the calls inside the two bodies."""
    places, arguments = [*forward.invars, *forward.outvars], len(forward.invars)
    others = [x for i, x in enumerate(forward.outvars, arguments) if i not in wiring.residuals]
    in_memory: dict[Var, int] = {
        x: cost for i, cost in wiring.offered if isinstance(x := places[i], Var)
    }

    # In one list of equations, the backward body reads the forward body's own variables.
    sources = list(zip(backward.invars, wiring.sources, strict=True))
    joined = {x: Var(x.aval) if i is None else places[i] for x, i in sources}
    own: set[Any] = {joined[x] for x, i in sources if i is None} | {*backward.constvars}
    eqns = [*forward.eqns, *(copied(eqn, joined) for eqn in backward.eqns)]
    results, boundary = substituted(backward.outvars, joined), len(forward.eqns)
    kept = {x for x, cost in in_memory.items() if not cost}.union(variables(results))
    entered = enter(Program(eqns, {*variables([*others, *results])}, kept, boundary), divider)
    so_far = sum(size_of(places[i]) for i in wiring.residuals)
    given_passes = Passes(forward, (), results, own, in_memory, so_far, list(entered) != eqns)
    passes = divider.divide(given_passes.with_equations(entered[:boundary], entered[boundary:]))
    if passes is None:
        return None
    before, saved, residuals = passes.forward.eqns, passes.saved, passes.residuals
    cheap = recomputable(before)

    outputs = [*others, *residuals]
    forward = forward.replace(outvars=outputs, eqns=without_unread(before, outputs, cheap))
    shift = [i for i in range(len(places)) if i not in wiring.residuals]
    moved = {old: new for new, old in enumerate(shift)}
    place_of = {x: moved[i] for i, _ in wiring.offered if isinstance(x := places[i], Var)}
    place_of |= {x: i for i, x in enumerate(residuals, len(shift))}
    staying = [joined[x] for x, i in sources if i not in wiring.residuals]
    passed = set(variables(staying))
    leading = [x for x in saved if x not in passed and place_of[x] < wiring.consts]
    trailing = [x for x in saved if x not in passed and place_of[x] >= wiring.consts]

    given = [*leading, *staying, *trailing]
    invars = [Var(x.aval) for x in given]
    names = {x: new for x, new in zip(given, invars, strict=True) if isinstance(x, Var)}
    after = list(_renamed(passes.backward, names, cheap))
    backward = backward.replace(invars=invars, outvars=substituted(results, names), eqns=after)
    return Partition(forward, backward, *([place_of[x] for x in xs] for xs in (leading, trailing)))
