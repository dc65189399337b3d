"""Arrays in index notation, where `c * x.T` is the two factors `c[] x[1, 0]`.

An array is symmetric if swapping two indices gives the same factors, in any order.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple


class Swap(NamedTuple):
    """Of two axes. One that also conjugates leaves a Hermitian array as it is."""

    first: int
    second: int
    conjugates: bool


REAL = Swap(0, 0, True)
"""Only conjugates, so it leaves real values as they are."""


class Source(NamedTuple):
    """An array that is not taken apart. It has only the axes along which it may vary."""

    number: int
    symmetries: tuple[Swap, ...]


class Factor(NamedTuple):
    source: Source
    indices: tuple[int, ...]
    """For each axis of the source, the term's axis that runs along it, never one of size 1."""
    is_conjugated: bool = False


Term = tuple[Factor, ...]
"""The element-wise product of these. It is constant along the axes that they do not name."""


def is_complex(aval: Any) -> bool:
    return getattr(getattr(aval, "dtype", None), "kind", None) == "c"


def is_real(term: Term) -> bool:
    return all(REAL in factor.source.symmetries for factor in term)


def long_axes(aval: Any) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(getattr(aval, "shape", ())) if size != 1)


def indices_in(terms: Iterable[Term]) -> tuple[int, ...]:
    """In order of appearance, which no transpose changes."""
    return tuple(dict.fromkeys(i for term in terms for factor in term for i in factor.indices))


def reindexed(term: Term, new: Mapping[int, int] | Sequence[int]) -> Term:
    return tuple(Factor(source, tuple(new[i] for i in old), conj) for source, old, conj in term)


def conjugated(term: Term) -> Term:
    return tuple(Factor(source, indices, not conj) for source, indices, conj in term)


def _canonical(factor: Factor, swap: Swap | None) -> Factor:
    """After the swap, with the indices in order wherever the source's symmetries allow."""
    source, conj = factor.source, factor.is_conjugated
    new = {swap.first: swap.second, swap.second: swap.first} if swap else {}
    indices = [new.get(i, i) for i in factor.indices]
    conj ^= bool(swap and swap.conjugates)
    for first, second, conjugates in source.symmetries:
        if first != second and indices[first] > indices[second]:
            indices[first], indices[second] = indices[second], indices[first]
            conj ^= conjugates
    return Factor(source, tuple(indices), conj and REAL not in source.symmetries)


def is_unchanged(terms: Sequence[Term], swap: Swap, *, in_any_order: bool = False) -> bool:
    before, after = (
        [sorted(_canonical(factor, how) for factor in term) for term in terms]
        for how in (None, swap)
    )
    return sorted(before) == sorted(after) if in_any_order else before == after


def possible_swaps(aval: Any, axes: Sequence[int], *, may_conjugate: bool) -> list[Swap]:
    pairs = [(i, j) for i, j in itertools.combinations(axes, 2) if aval.shape[i] == aval.shape[j]]
    plain = [Swap(i, j, False) for i, j in pairs]
    return [*plain, *(Swap(i, j, True) for i, j in pairs), REAL] if may_conjugate else plain


def symmetries_of(term: Term, aval: Any) -> frozenset[Swap]:
    swaps = possible_swaps(aval, long_axes(aval), may_conjugate=is_complex(aval))
    return frozenset(swap for swap in swaps if is_unchanged([term], swap))


def whole(number: int, aval: Any, axes: tuple[int, ...], symmetries: Iterable[Swap]) -> Term:
    """A source that varies along these axes, as a term."""
    own = set() if is_complex(aval) else {REAL}
    for swap in symmetries:
        first, second = (0, 0) if swap == REAL else sorted(map(axes.index, swap[:2]))
        own.add(Swap(first, second, swap.conjugates))
    return (Factor(Source(number, tuple(sorted(own))), axes),)
