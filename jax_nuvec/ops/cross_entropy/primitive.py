"""The primitives of a loss: each token's with its gradients, their weighted sum, and a tangent."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import partial_eval

from jax_nuvec.epilogue.evaluation import of_chosen, tangent_of
from jax_nuvec.ops.base.lowering import InlinedLowering, is_partitioned_by_xla
from jax_nuvec.ops.base.primitive import define
from jax_nuvec.ops.base.records import is_recording
from jax_nuvec.ops.cross_entropy.lowering import LossLowering
from jax_nuvec.ops.cross_entropy.reference import Loss, Operands, plain, plain_losses

COUNT = len(Operands._fields)
# Forward mode holds the f32 logits of this many tokens, and their tangents.
_TANGENT_TOKENS = 1024


def _one_by_one(function: Callable[..., Any], operands: Sequence[Any], axes: Sequence[Any]) -> Any:
    mapped = [i for i, axis in enumerate(axes) if axis is not None]
    leading = [jnp.moveaxis(operands[i], axes[i], 0) for i in mapped]
    return lax.map(lambda own: of_chosen(function, operands, mapped)(*own), leading)


def _shares_w(axes: Sequence[int | None]) -> bool:
    given = Operands(*axes[:COUNT])
    return given.w is None and given.scalars is None


def _of_tokens(count: int) -> list[int]:
    """The places of the operands that have the tokens' axes, among this many."""
    places = Operands(*range(COUNT))
    return [places.x, places.labels, places.weights, *range(COUNT, count)]


def _with_more_tokens(
    function: Callable[..., Any], operands: Sequence[Any], axes: Sequence[Any], places: list[int]
) -> Any:
    stack = jax.vmap(lambda *x: x, tuple(axes[i] for i in places))
    return of_chosen(function, operands, places)(*stack(*(operands[i] for i in places)))


def _batch_loss(axis_data: Any, operands: Sequence[Any], axes: Sequence[Any], *, loss: Loss) -> Any:
    """A mapped axis adds tokens, unless each index has a w or a gradient of its own."""
    bind = functools.partial(loss_p.bind, loss=loss)
    if _shares_w(axes) and not loss.has_gradients[1]:
        results = _with_more_tokens(bind, operands, axes, _of_tokens(COUNT))
    elif axis_data.explicit_mesh_axis:
        results = jax.vmap(functools.partial(plain, loss=loss), tuple(axes))(*operands)
    else:
        results = _one_by_one(bind, operands, axes)
    return results, [0] * len(results)


def _without_unread_gradients(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    """The forward pass of a checkpoint reads none."""
    eqn = rest[-1]  # From JAX 0.12 on, another argument comes before it.
    loss = eqn.params["loss"]
    kept = list(compress(loss.differentiated, used[1:]))
    params = {"loss": replace(loss, has_gradients=(0 in kept, 1 in kept))}
    eqn = eqn.replace(outvars=list(compress(eqn.outvars, [True, *used[1:]])), params=params)
    return [any(used)] * COUNT, eqn if any(used) else None


loss_p = define(
    "nuvec_cross_entropy",
    LossLowering,
    _batch_loss,
    abstract_eval=lambda *operands, loss: loss.result_types(*operands),
    multiple_results=True,
)
partial_eval.dce_rules[loss_p] = _without_unread_gradients


def weighted_sum(losses: jax.Array, weights: jax.Array) -> jax.Array:
    return (weights * losses).sum()


class _Total(InlinedLowering[Loss]):
    """Knowing that only this sum is read, a derivative takes its gradients in the forward pass."""

    @staticmethod
    def reference(*operands: jax.Array, loss: Loss) -> jax.Array:
        return weighted_sum(loss_p.bind(*operands, loss=loss)[0], Operands(*operands).weights)


def _batch_total(
    axis_data: Any, operands: Sequence[Any], axes: Sequence[Any], *, loss: Loss
) -> Any:
    """With a shared w it becomes a sum of token losses, or each index would get a gradient of w."""
    if _shares_w(axes) or axis_data.explicit_mesh_axis:
        return jax.vmap(functools.partial(_Total.reference, loss=loss), tuple(axes))(*operands), 0
    return _one_by_one(functools.partial(total_p.bind, loss=loss), operands, axes), 0


total_p = define("nuvec_cross_entropy_total", _Total, _batch_total)


def plain_tangent(*operands: jax.Array, loss: Loss) -> jax.Array:
    """The tangents of the differentiated operands follow the loss's own."""
    tangents = dict(zip(loss.differentiated, operands[COUNT:], strict=True))
    return tangent_of(functools.partial(plain_losses, loss=loss), operands[:COUNT], tangents)


def _tangent_in_chunks(*operands: jax.Array, loss: Loss) -> jax.Array:
    shape = Operands(*operands[:COUNT]).labels.shape
    places = _of_tokens(COUNT + loss.has_gradients[0])
    of_token = of_chosen(functools.partial(plain_tangent, loss=loss), operands, places)
    tokens = [operands[i].reshape(-1, *operands[i].shape[len(shape) :]) for i in places]
    return lax.map(lambda x: of_token(*x), tokens, batch_size=_TANGENT_TOKENS).reshape(shape)


class _Tangent(InlinedLowering[Loss]):
    """Of each token's loss. Its transpose is the gradients, with the cotangents as weights."""

    reference = plain_tangent

    def for_platforms(self, _: Any) -> Any:
        tokens = self.avals[-1].size
        is_long = isinstance(tokens, int) and tokens > _TANGENT_TOKENS and self.avals[0].size > 0
        # XLA would gather sharded tokens to loop over them, and `explain` cannot count the trips.
        is_whole = is_partitioned_by_xla(self.ctx) or is_recording() or not is_long
        return self.inline(plain_tangent if is_whole else _tangent_in_chunks)


def _batch_tangent(
    axis_data: Any, operands: Sequence[Any], axes: Sequence[Any], *, loss: Loss
) -> Any:
    bind = functools.partial(tangent_p.bind, loss=loss)
    if _shares_w(axes) and not (loss.has_gradients[1] and axes[-1] is not None):
        return _with_more_tokens(bind, operands, axes, _of_tokens(COUNT + loss.has_gradients[0])), 0
    if axis_data.explicit_mesh_axis:
        return jax.vmap(functools.partial(plain_tangent, loss=loss), tuple(axes))(*operands), 0
    return _one_by_one(bind, operands, axes), 0


tangent_p = define(
    "nuvec_cross_entropy_tangent",
    _Tangent,
    _batch_tangent,
    abstract_eval=lambda *operands, loss: loss.result_types(*operands[:COUNT])[0],
)
