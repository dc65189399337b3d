"""An FP8 layer's tangent, as one linear equation whose transpose is the layer's backward pass.

The backward pass quantises its cotangents, which no linear function's transpose could do. So the
two directions are written separately, and agree to within FP8's rounding.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_nuvec.jaxprs.pruning import call_pruned
from jax_nuvec.ops.base.primitive import types_of
from jax_nuvec.ops.fp8.base import refuse_derivative

Pass = Callable[[Any, Any], Any]


@dataclass(frozen=True, eq=False)
class _Tangent:
    """A pass takes a tuple of residuals and one of tangents or cotangents, and gives a list."""

    forward: Pass
    backward: Pass
    residuals: int
    """How many of the operands, the first ones, they are."""

    def __repr__(self) -> str:
        return f"{self.residuals} residuals"


def linear_in(tangents: Any, residuals: Any, forward: Pass, backward: Pass) -> list[jax.Array]:
    """`forward(residuals, tangents)`, which is a list. Both arguments are pytrees.

    `backward(residuals, cotangents)` gives a pytree with the leaves of `tangents`, in their order.
    """
    (kept, of_kept), (moving, of_moving) = map(jax.tree.flatten, (residuals, tangents))
    how = _Tangent(
        lambda kept, moving: forward(
            jax.tree.unflatten(of_kept, kept), jax.tree.unflatten(of_moving, moving)
        ),
        lambda kept, given: jax.tree.leaves(backward(jax.tree.unflatten(of_kept, kept), given)),
        len(kept),
    )
    return _tangent_p.bind(*kept, *moving, how=how)


def _evaluate(*operands: jax.Array, how: _Tangent) -> list[jax.Array]:
    return call_pruned(lambda *x: how.forward(x[: how.residuals], x[how.residuals :]), *operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, how: _Tangent) -> Any:
    if not all(isinstance(x, ad.Zero) for x in tangents[: how.residuals]):
        refuse_derivative()
    moving = map(ad.instantiate_zeros, tangents[how.residuals :])
    results = _tangent_p.bind(*primals, how=how)
    return results, _tangent_p.bind(*primals[: how.residuals], *moving, how=how)


def _transpose(cotangents: Sequence[Any], *operands: Any, how: _Tangent) -> list[Any]:
    """Its steps are equations of the caller's jaxpr, where a lowering can join them to others."""
    if all(isinstance(x, ad.Zero) for x in cotangents):
        return [None] * len(operands)
    count, given = how.residuals, map(ad.instantiate_zeros, cotangents)
    found = call_pruned(lambda *x: how.backward(x[:count], x[count:]), *operands[:count], *given)
    pairs = zip(found, operands[count:], strict=True)
    return [None] * count + [x if ad.is_undefined_primal(y) else None for x, y in pairs]


def _batch(axis_data: Any, operands: Sequence[Any], axes: Sequence[Any], *, how: _Tangent) -> Any:
    if all(axis is None for axis in axes):
        results = _tangent_p.bind(*operands, how=how)
        return results, [None] * len(results)
    of_kept, of_moving = tuple(axes[: how.residuals]), tuple(axes[how.residuals :])
    vmap = functools.partial(jax.vmap, spmd_axis_name=axis_data.spmd_name)

    def backward(kept: Sequence[jax.Array], given: Sequence[jax.Array]) -> list[jax.Array]:
        """Each example has its own scales, and so its own part of a shared array's gradient."""
        found = zip(vmap(how.backward, (of_kept, 0))(kept, given), of_moving, strict=True)
        return [x.sum(0) if axis is None else jnp.moveaxis(x, 0, axis) for x, axis in found]

    mapped = _Tangent(vmap(how.forward, (of_kept, of_moving)), backward, how.residuals)
    results = _tangent_p.bind(*operands, how=mapped)
    return results, [0] * len(results)


_tangent_p = Primitive("nuvec_fp8_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_evaluate)
_tangent_p.def_abstract_eval(functools.partial(types_of, _evaluate))
mlir.register_lowering(_tangent_p, mlir.lower_fun(_evaluate), cacheable=False)
ad.primitive_jvps[_tangent_p] = _jvp
ad.primitive_transposes[_tangent_p] = _transpose
batching.fancy_primitive_batchers[_tangent_p] = _batch
