"""Moves a backward `scan`'s marked quantisations to the forward one, which saves their results."""

import collections
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_nuvec.gemm.backends.cublaslt import Granularity
from jax_nuvec.jaxprs.calls import Call
from jax_nuvec.jaxprs.inlining import copied, substituted
from jax_nuvec.ops.fp8.quantize.primitive import quantize_p
from jax_nuvec.ops.fp8.scales import fitted_scale
from jax_nuvec.transforms.accelerate.flat.merging import (
    copies_of,
    equal_quantizations,
    is_quantization,
    merged,
)
from jax_nuvec.transforms.accelerate.flat.moving import Movable
from jax_nuvec.transforms.accelerate.replacing import equations_of
from jax_nuvec.transforms.accelerate.residuals.partition import Passes
from jax_nuvec.transforms.accelerate.residuals.recomputable import variables
from jax_nuvec.transforms.accelerate.sharing_mark import shared_p

# Three roundings lie between a maximum and its scale times the format's largest value.
_ULPS = 3


def largest_bits_for(scale: jax.Array, dtype: np.dtype) -> jax.Array:
    """A maximum to which exactly this scale is fitted."""
    guess = lax.bitcast_convert_type(scale * np.float32(jnp.finfo(dtype).max), np.uint32)
    near = guess[..., None] + lax.iota(np.uint32, 2 * _ULPS + 1) - np.uint32(_ULPS)
    found = jnp.where(fitted_scale(near, dtype) == scale[..., None], near, np.uint32(0)).max(-1)
    return jnp.where(jnp.isnan(scale), guess, found)


def _to_move(passes: Passes, movable: Movable) -> Iterator[JaxprEqn]:
    """Those that have room, and those whose result replaces a residual."""
    readers = collections.defaultdict[Any, set[Any]](set)
    for eqn in passes.backward:
        for x in variables(eqn.invars):
            readers[x].add(eqn.primitive)
    replaced = {x for x in passes.residuals if readers[x] == {shared_p}}
    for eqn in filter(is_quantization, movable.eqns):
        marks = [x for x in movable.views_before(eqn) if x.primitive is shared_p]
        if any(x.params["has_room"] or x.invars[0] in replaced for x in marks):
            yield eqn


def _with_copies_saved(passes: Passes) -> Passes | None:
    movable = Movable(passes.backward, passes.saved)
    if not (chosen := set(_to_move(passes, movable))):
        return None
    names: dict[Var, Any] = {}
    moved = [copied(eqn, names) for eqn in movable.with_sources(chosen)]
    copies = {x: names[x] for eqn in chosen for x in eqn.outvars}
    after = [x.replace(substituted(x.invars, copies)) for x in passes.backward if x not in chosen]
    passes = passes.with_equations([*passes.forward.eqns, *moved], after)
    passes = passes._replace(results=substituted(passes.results, copies))
    needed = passes.forward.replace(
        outvars=[*passes.forward.outvars, *passes.saved],
        debug_info=passes.forward.debug_info.with_unknown_names(),
    )
    return passes.with_equations(merged(needed).eqns, after)


def _with_maxima_saved(passes: Passes) -> Passes | None:
    """Both copies of a tensor have one scale, so the backward body need not measure it again."""
    forward, measured = set(passes.forward.eqns), dict[JaxprEqn, list[JaxprEqn]]()
    movable = Movable(passes.backward, passes.saved)
    for first, *others in equal_quantizations([*passes.forward.eqns, *movable.eqns]):
        how = first.params["how"]
        if first not in forward or first.primitive is not quantize_p:
            continue
        if how.granularity is not Granularity.TENSOR:
            continue
        _, scale = next(iter(copies_of(first).values()))
        for eqn in set(others) - forward:
            maxima = Var(scale.aval.update(dtype=np.dtype(np.uint32)))
            find = functools.partial(largest_bits_for, dtype=how.dtype)
            given = eqn.replace([*eqn.invars, *[maxima] * len(copies_of(eqn))])
            measured[eqn] = [*equations_of(find, [scale], [maxima], eqn), given]
    after = [new for eqn in passes.backward for new in measured.get(eqn, [eqn])]
    return passes._replace(backward=after) if measured else None


class SavedCopies(NamedTuple):
    """A `Divider`."""

    passes_maxima: bool
    shares_operands: bool = True

    def inside(self, forward: Call, backward: Call) -> "SavedCopies":
        return self

    def divide(self, passes: Passes) -> Passes | None:
        new = _with_copies_saved(passes)
        if self.passes_maxima:
            new = _with_maxima_saved(new or passes) or new
        return new or (passes if passes.has_changed else None)
