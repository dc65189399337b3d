"""The flat form of a program with FP8 layers, in which each array is quantised once.

The layers' equations stand directly in the jaxpr that holds them, so it has no derivative.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters import partial_eval

from jax_nuvec.jaxprs.inlining import inlined, without_identities
from jax_nuvec.jaxprs.rewriting import Rewriter, holding
from jax_nuvec.transforms.accelerate.flat.hoisting import hoisted
from jax_nuvec.transforms.accelerate.flat.merging import is_quantization, merged
from jax_nuvec.transforms.accelerate.flat.saving import SavedCopies
from jax_nuvec.transforms.accelerate.residuals.pairs import with_pairs_divided
from jax_nuvec.transforms.accelerate.sharing_mark import shared_p

holds_fp8 = holding(lambda eqn: is_quantization(eqn) or eqn.primitive is shared_p)


def _is_mark(eqn: JaxprEqn) -> bool:
    return eqn.primitive is shared_p


_holds_mark = holding(_is_mark)


@dataclass(frozen=True)
class _Flattener(Rewriter):
    passes_maxima: bool

    def equations(self, jaxpr: Jaxpr) -> Iterator[tuple[JaxprEqn, Rewriter]]:
        return ((eqn, self) for eqn in inlined(jaxpr, holds_fp8, is_final=True).eqns)

    def rewrite_afresh(self, jaxpr: Any) -> Any:
        if not any(map(holds_fp8, jaxpr.eqns)):
            return jaxpr
        with_flat_bodies = super().rewrite_afresh(jaxpr)
        if not isinstance(jaxpr, Jaxpr):
            return with_flat_bodies
        divider = SavedCopies(self.passes_maxima)
        return merged(with_pairs_divided(hoisted(with_flat_bodies), divider))


@dataclass(frozen=True)
class _Unmarker(Rewriter):
    def equations(self, jaxpr: Jaxpr) -> Iterator[tuple[JaxprEqn, Rewriter]]:
        return ((eqn, self) for eqn in without_identities(jaxpr, _is_mark).eqns)

    def rewrite_afresh(self, jaxpr: Any) -> Any:
        return super().rewrite_afresh(jaxpr) if any(map(_holds_mark, jaxpr.eqns)) else jaxpr


def _pruned(jaxpr: Jaxpr) -> Jaxpr:
    return partial_eval.dce_jaxpr(jaxpr, True, instantiate=True)[0]


def flattened(jaxpr: Jaxpr, *, passes_maxima: bool = False) -> Jaxpr:
    """Of a jaxpr without constants or Refs. It keeps the marks, and so can be flattened again.

    A quantisation that is given its maxima can be neither mapped nor partitioned.
    """
    return _pruned(_Flattener(passes_maxima).rewrite(_pruned(jaxpr)))


def without_marks(jaxpr: Jaxpr) -> Jaxpr:
    return _Unmarker().rewrite(jaxpr)
