"""Hides the forward pass of an FP8 region from the transformations that its twin answers.

That pass gets only zero cotangents, but JAX still transposes each of its equations. A `scan` or a
`cond` turns symbolic zeros into arrays, so a rule cannot tell them apart and needs a mark.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jax_nuvec.jaxprs.rewriting import Rewriter
from jax_nuvec.ops.base.primitive import types_of
from jax_nuvec.ops.fp8.base import has_no_derivative


def _held(eqn: Any) -> JaxprEqn:
    if eqn.primitive.name == constant_p.name:
        return eqn.replace(primitive=constant_p)
    if eqn.primitive is lax.gather_p and eqn.invars[0].aval.dtype.kind == "i":
        return eqn.replace(primitive=_gather_p, params={**eqn.params, "mapped": ()})
    if not has_no_derivative(eqn.primitive):
        return eqn
    ((name, how),) = eqn.params.items()
    return eqn.replace(params={name: replace(how, options=replace(how.options, is_held=True))})


@dataclass(frozen=True)
class _Holder(Rewriter):
    def equations(self, jaxpr: Jaxpr) -> Iterator[tuple[JaxprEqn, Rewriter]]:
        return ((_held(eqn), self) for eqn in jaxpr.eqns)


def held(jaxpr: Jaxpr) -> Jaxpr:
    """The same work, whose FP8 steps a transposition skips and whose indices `checkify` trusts."""
    return _Holder().rewrite(jaxpr)


def _batch_constant(_: Any, values: Any, axes: Any) -> Any:
    return constant_p.bind(*values), axes[0]


constant_p = Primitive("stop_gradient")
"""JAX's, with a transpose. It has the same name, by which other code knows it for an identity."""
constant_p.def_abstract_eval(lambda x: x)
constant_p.def_impl(lambda x: x)
mlir.register_lowering(constant_p, lambda _, x: [x])
batching.fancy_primitive_batchers[constant_p] = _batch_constant
ad.defjvp(constant_p, None)
ad.primitive_transposes[constant_p] = lambda cotangent, _: [cotangent]


def _gather(*operands: jax.Array, mapped: Sequence[Any], **params: Any) -> jax.Array:
    """`mapped` has the axes of each `vmap` around it, innermost first."""
    gather: Any = functools.partial(lax.gather_p.bind, **params)
    return functools.reduce(jax.vmap, mapped, gather)(*operands)


def _batch_gather(_: Any, operands: Any, axes: Any, *, mapped: Any, **params: Any) -> Any:
    if all(axis is None for axis in axes):
        return _gather_p.bind(*operands, mapped=mapped, **params), None
    return _gather_p.bind(*operands, mapped=(*mapped, tuple(axes)), **params), 0


_gather_p = Primitive("nuvec_unchecked_gather")
"""A ragged layer's padding has indices out of bounds by design, which `checkify` would report."""
_gather_p.def_impl(_gather)
_gather_p.def_abstract_eval(lambda *x, **params: types_of(_gather, *x, **params)[0])
mlir.register_lowering(_gather_p, mlir.lower_fun(_gather, multiple_results=False), cacheable=False)
batching.fancy_primitive_batchers[_gather_p] = _batch_gather
