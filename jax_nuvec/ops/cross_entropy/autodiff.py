"""A loss's derivatives. Only higher ones, and those by its scalars, take the plain expression."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.interpreters import ad

from jax_nuvec.epilogue.evaluation import jvp_of
from jax_nuvec.ops.cross_entropy.primitive import (
    COUNT,
    loss_p,
    plain_tangent,
    tangent_p,
    total_p,
    weighted_sum,
)
from jax_nuvec.ops.cross_entropy.reference import (
    Loss,
    Operands,
    plain,
    plain_losses,
    without_ignored,
)


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero)


def _differentiating(loss: Loss, given: Operands[Any], changes: Operands[Any]) -> tuple[Loss, Any]:
    """Also gives the tangents of x and w that move. An ignored row's may be NaN, as its x is."""
    moving = [without_ignored(changes.x, given.labels)] if _moves(changes.x) else []
    moving += [changes.w] if _moves(changes.w) else []
    return replace(loss, has_gradients=(_moves(changes.x), _moves(changes.w))), moving


def _jvp_of_losses(primals: Sequence[Any], tangents: Sequence[Any], *, loss: Loss) -> Any:
    changes = Operands(*tangents)
    if any(loss.has_gradients) or _moves(changes.scalars):
        return jvp_of(functools.partial(plain, loss=loss), primals, tangents)
    (losses,) = loss_p.bind(*primals, loss=loss)
    linear, moving = _differentiating(loss, Operands(*primals), changes)
    if not moving:
        return [losses], [ad.Zero(jax.typeof(losses).to_tangent_aval())]
    return [losses], [tangent_p.bind(*primals, *moving, loss=linear)]


def _jvp_of_total(primals: Sequence[Any], tangents: Sequence[Any], *, loss: Loss) -> Any:
    given, changes = Operands(*primals), Operands(*tangents)
    if _moves(changes.scalars):
        return jvp_of(
            lambda *x: weighted_sum(plain_losses(*x, loss=loss), Operands(*x).weights),
            primals,
            tangents,
        )
    loss, moving = _differentiating(loss, given, changes)
    # A loss scale arrives only with the cotangent, and f16 would underflow without it.
    if loss.gradient_dtype == np.float16:
        loss = replace(loss, gradient_dtype=np.dtype(np.float32))
    losses, *gradients = loss_p.bind(*primals, loss=loss)
    pairs = list(zip(gradients, moving, strict=True))
    pairs += [(losses, changes.weights)] if _moves(changes.weights) else []

    # Without the checkpoint, the backward pass would keep the widened gradients.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def inner_product(*pair: jax.Array) -> jax.Array:
        return weighted_sum(*(x.astype(given.weights.dtype) for x in pair))

    terms = (inner_product(*pair) for pair in pairs)
    return weighted_sum(losses, given.weights), functools.reduce(ad.add_jaxvals, terms)


def _transpose_gradients(cotangents: Sequence[Any], *operands: Any, loss: Loss) -> Any:
    """They are linear in the weights, and in nothing else."""
    given = Operands(*operands)
    if any(map(ad.is_undefined_primal, given._replace(weights=None))):
        raise NotImplementedError("linear_cross_entropy is not linear, and has no transpose")
    known = given._replace(weights=ad.zeros_like_aval(given.weights.aval))
    changes = map(ad.instantiate_zeros, cotangents[1:])
    return Operands(None, None, None, tangent_p.bind(*known, *changes, loss=loss), None)


def _transpose_tangent(cotangent: Any, *operands: Any, loss: Loss) -> list[Any]:
    given = Operands(*operands[:COUNT])._replace(weights=ad.instantiate_zeros(cotangent))
    _, *gradients = loss_p.bind(*given, loss=loss)
    pairs = zip(gradients, operands[COUNT:], strict=True)
    return [None] * COUNT + [x if ad.is_undefined_primal(y) else None for x, y in pairs]


def _jvp_of_tangent(primals: Sequence[Any], tangents: Sequence[Any], *, loss: Loss) -> Any:
    return jvp_of(functools.partial(plain_tangent, loss=loss), primals, tangents)


ad.primitive_jvps[loss_p] = _jvp_of_losses
ad.primitive_jvps[total_p] = _jvp_of_total
ad.primitive_jvps[tangent_p] = _jvp_of_tangent
ad.primitive_transposes[loss_p] = _transpose_gradients
ad.primitive_transposes[tangent_p] = _transpose_tangent
