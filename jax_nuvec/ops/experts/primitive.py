"""The layer's primitive. `vmap` adds to its tokens, and reverse mode takes its backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.interpreters import ad

from jax_nuvec.epilogue.evaluation import jvp_of, vary_like
from jax_nuvec.jaxprs.pruning import call_pruned
from jax_nuvec.ops.base.lowering import InlinedLowering
from jax_nuvec.ops.base.primitive import define
from jax_nuvec.ops.dot.derivative import Derivative, transpose_of
from jax_nuvec.ops.experts.layer import Layer, Operands, backward, forward
from jax_nuvec.ops.experts.routing import Routing, route


@dataclass(frozen=True, eq=False)
class Experts(Layer):
    """Its operands are the leaves of `Operands`, and then the router's indices."""

    structure: Any

    def named(self, leaves: Sequence[Any]) -> Operands:
        return self.structure.unflatten(leaves[: self.structure.num_leaves])

    def routing(self, operands: Sequence[jax.Array]) -> Routing:
        return route(operands[-1], self.named(operands).w_up.shape[0])

    def __str__(self) -> str:
        return str(self.precision)


def apply_experts(layer: Layer, given: Operands, indices: jax.Array) -> jax.Array:
    leaves, structure = jax.tree.flatten(given)
    experts = Experts(layer.activation, layer.precision, layer.options, structure)
    return experts_p.bind(*vary_like([*leaves, indices]), experts=experts)


def _definition(*operands: jax.Array, experts: Experts) -> jax.Array:
    def result(*operands: jax.Array) -> jax.Array:
        return forward(experts, experts.routing(operands), experts.named(operands))[0]

    return call_pruned(result, *operands)[0]


class _Lowering(InlinedLowering[Experts]):
    reference = _definition


def _batch(
    axis_data: Any, operands: Sequence[Any], axes: Sequence[Any], *, experts: Experts
) -> Any:
    x, weights, *shared, indices = operands
    if any(axis is not None for axis in axes[2:-1]):
        return jax.vmap(lambda *x: _definition(*x, experts=experts), tuple(axes))(*operands), 0
    stacks = jax.vmap(lambda *x: x, (*axes[:2], axes[-1]))(x, weights, indices)
    x, weights, indices = (lax.collapse(x, 0, 2) for x in stacks)
    result = experts_p.bind(x, weights, *shared, indices, experts=experts)
    return result.reshape(*stacks[0].shape[:2], result.shape[1]), 0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _LayerDerivative(Derivative):
    """Its arguments are the layer's operands, its routing and its saved pre-activations."""

    experts: Experts

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        return call_pruned(self._gradients if self.is_transposed else super().__call__, *operands)

    def _gradients(self, *operands: jax.Array) -> list[jax.Array]:
        given, (routing, saved) = self.experts.named(operands), _after(self.experts, operands[:-1])
        present = [name for name, x in given._asdict().items() if x is not None]
        wanted = [present[place] for place in self.moving]
        return list(backward(self.experts, routing, given, saved, operands[-1], wanted).values())

    def as_epilogue(self, *types: Any) -> None:
        return None


def _after(experts: Experts, arguments: Sequence[Any]) -> tuple[Routing, Sequence[Any]]:
    rest, count = arguments[experts.structure.num_leaves :], len(Routing._fields)
    return Routing(*rest[:count]), rest[count:]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, experts: Experts) -> Any:
    if not all(isinstance(x, ad.Zero) for x in experts.named(tangents).constants):
        return jvp_of(lambda *x: _definition(*x, experts=experts), primals, tangents)

    def result_of(*arguments: jax.Array) -> jax.Array:
        return forward(experts, _after(experts, arguments)[0], experts.named(arguments))[0]

    routing = experts.routing(primals)
    result, *saved = forward(experts, routing, experts.named(primals))
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    derivative = _LayerDerivative(result_of, tuple(moving), experts.options, experts=experts)
    return result, derivative.bind(*primals[:-1], *routing, *saved, *moving.values())[0]


def _transpose(cotangent: Any, *operands: Any, experts: Experts) -> list[Any]:
    """Derivatives never need it, but `jax.linear_transpose` does."""
    return transpose_of(lambda *x: [_definition(*x, experts=experts)], [cotangent], operands)


experts_p = define("nuvec_experts", _Lowering, _batch)
ad.primitive_jvps[experts_p] = _jvp
ad.primitive_transposes[experts_p] = _transpose
