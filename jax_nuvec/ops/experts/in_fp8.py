"""A layer's two passes in FP8. Their epilogues are those of layer.py.

Padding has a share of zero and no cotangent. So its hidden values and its slopes are zero, and
those arrays are quantised as they lie.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jax_nuvec.epilogue.evaluation import of_chosen, vary_like
from jax_nuvec.gemm.problem import Rest
from jax_nuvec.jaxprs.pruning import call_pruned
from jax_nuvec.ops.dot.lowering import notes_on_epilogue
from jax_nuvec.ops.experts.layer import (
    Layer,
    Operands,
    forward,
    hidden_rows,
    of_last_bias,
    slopes_of,
    small_gradients,
)
from jax_nuvec.ops.experts.padding import padded
from jax_nuvec.ops.experts.routing import Routing, route
from jax_nuvec.ops.fp8.fused.primitive import multiply_fused
from jax_nuvec.ops.fp8.fused.reference import FusedScaled
from jax_nuvec.ops.fp8.layer import Copies, unless_zero
from jax_nuvec.ops.fp8.quantize.gathering import quantize_rows
from jax_nuvec.ops.fp8.quantize.primitive import Stored, quantize_copies
from jax_nuvec.ops.fp8.quantize.reference import Quantization
from jax_nuvec.ops.fp8.ragged import Fp8Fused, scaled_like, sum_in_groups, sum_of_products
from jax_nuvec.ops.fp8.recipes import Recipe
from jax_nuvec.ops.fp8.scales import dequantized
from jax_nuvec.ops.fp8.stored import copies_of, stored_as
from jax_nuvec.ops.fp8.tangent import linear_in
from jax_nuvec.ops.ragged.fused import Fused
from jax_nuvec.ops.ragged.reference import RaggedProduct


@dataclass(frozen=True, eq=False)
class Fp8Layer(Layer):
    """In `forward`, each product quantises its own operands and has its own derivative."""

    recipe: Recipe

    def product(self, bare: RaggedProduct, **fields: Any) -> Fused:
        # A closed-over array's gradient sums over every row, so none may be left unwritten.
        fields["rest"] = Rest.ZERO
        return Fp8Fused.like(bare, recipe=self.recipe, is_padded=True, **fields)

    def __call__(self, given: Operands, indices: jax.Array) -> jax.Array:
        leaves, structure = jax.tree.flatten(given)
        varying = jax.tree.unflatten(structure, vary_like(leaves, indices))
        stored = {name: stored_as(getattr(given, name)) for name in ("w_up", "w_gate", "w_down")}
        return _apply(self, padded(route(indices, given.w_up.shape[0])), varying, stored)


class _Factor(NamedTuple):
    """A quantised copy, with K last, and the shape and dtype of the operand that it stands for."""

    stored: Stored
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class _OfFactors(Fused):
    """`bind` takes a `_Factor` for each factor. Quantising has gathered the rows."""

    def bind(self, *operands: Any) -> list[jax.Array]:
        (a, weights, inputs), grouping = self.apart(operands)
        noted = replace(self, options=self.options.noting(*notes_on_epilogue(self)))
        factors = (array for x in (a, *weights) for array in x.stored)
        product = scaled_like(noted, has_whole_blocks=True)
        return multiply_fused(product, *factors, *inputs, grouping.sizes)


@dataclass(frozen=True, eq=False)
class _Passes(Layer):
    """Its products take `_Factor`s."""

    recipe: Recipe

    def product(self, bare: RaggedProduct, **fields: Any) -> Fused:
        # A scale may span the rows past the groups.
        return _OfFactors.like(bare, **{"rest": Rest.ZERO, **fields})

    def quantize(self, role: str, x: jax.Array, *copies: bool, tokens: Any = None) -> Copies:
        granularity, dtype, *_ = getattr(self.recipe, role)
        how = Quantization(granularity, dtype, self.options, copies, separate_axes=x.ndim - 2)
        return quantize_copies(x, how) if tokens is None else quantize_rows(x, tokens[:, 0], how)


class _Saved(NamedTuple):
    routing: Routing
    given: Operands
    """A weight that the backward pass multiplies by is its `Stored` copy.

    x is as it was given: its gathered copy would take a byte for each of a token's choices.
    """
    preactivations: Sequence[jax.Array]
    hidden: Stored | None
    """Transposed, for the last weight's gradient."""


@jax.numpy_rank_promotion("allow")
def _forward(
    layer: _Passes,
    wanted: Collection[str],
    routing: Routing,
    given: Operands,
    stored: Mapping[str, Any],
) -> tuple[jax.Array, _Saved]:
    def factor(stored: Stored, like: jax.Array) -> _Factor:
        return _Factor(stored, like.shape, like.dtype)

    needs_slopes = not set(wanted) <= {"w_down", "b_down"}
    saves = {w: "x" in wanted for w, _ in given.inner} | {"w_down": needs_slopes}
    x = layer.quantize("x", given.x, False, tokens=routing.gathering.tokens)
    factors, kept = {"x": factor(x[False], given.x)}, {}
    for name, is_saved in saves.items():
        w = getattr(given, name)
        copies = copies_of(
            stored[name], functools.partial(layer.quantize, "w", w), [False] * is_saved + [True]
        )
        factors[name], kept[name] = factor(copies[True], w), copies.get(False, w)
    share, quantized = routing.by_rows(given.weights), given._replace(**factors)
    activated, *preactivations = hidden_rows(layer, routing, share, quantized)
    hidden = layer.quantize("x", activated, False, *[True] * ("w_down" in wanted))
    result = layer.combined(routing, factor(hidden[False], activated), share, quantized)
    saved = _Saved(routing, given._replace(**kept), preactivations * needs_slopes, hidden.get(True))
    return result, saved


def _of_inner(
    layer: _Passes, wanted: Collection[str], saved: _Saved, cotangent: jax.Array
) -> dict[str, jax.Array]:
    """The gradients that follow from the slopes, by name."""
    (routing, given, preactivations, _), dtype = saved, cotangent.dtype
    rows = layer.quantize("cotangent", cotangent, False, tokens=routing.tokens)[False]
    w_down = _Factor(given.w_down, given.w_down[0].shape, dtype)
    *slopes, _, of_shares = slopes_of(
        *(layer, routing, given._replace(w_down=w_down), preactivations),
        _Factor(rows, cotangent.shape, dtype),
    )
    found = small_gradients(layer, routing, given, cotangent, slopes, of_shares)
    copies = {
        w: layer.quantize("cotangent", slope, *needed)
        for (w, _), slope in zip(given.inner, slopes, strict=True)
        if (needed := [False] * ("x" in wanted) + [True] * (w in wanted))
    }
    if "x" in wanted:
        product = FusedScaled(
            dtype, layer.options, ragged="m", rest=Rest.SKIPPED, has_whole_blocks=True
        )
        pairs = [(own[False], getattr(given, w)) for w, own in copies.items()]
        found["x"] = sum_of_products(product, pairs, routing.gathering)
    x = layer.quantize("x", given.x, True, tokens=routing.gathering.tokens)[True]
    for w in filter(copies.__contains__, wanted):
        found[w] = sum_in_groups(x, copies[w][True], routing.sizes, dtype, layer.options)
    return found


@jax.numpy_rank_promotion("allow")
def _backward(
    layer: _Passes, wanted: Collection[str], saved: _Saved, cotangents: Sequence[jax.Array]
) -> list[jax.Array]:
    """The gradients that are `wanted`, in that order. The caller drops the work for others.

    The transposed copies of x and the cotangent have passes of their own. So they need not exist
    beside the pre-activations, the slopes and the weights' copies, where memory peaks.
    """
    (routing, given, preactivations, hidden), (cotangent,) = saved, cotangents
    found = _of_inner(layer, wanted, saved, cotangent) if preactivations else {}
    if hidden:
        rows = layer.quantize("cotangent", cotangent, True, tokens=routing.tokens)[True]
        found["w_down"] = sum_in_groups(hidden, rows, routing.sizes, cotangent.dtype, layer.options)
    if "b_down" in wanted and not preactivations:
        found["b_down"] = of_last_bias(layer, routing, given, cotangent)[0]
    likes = given._replace(w_up=cotangent, w_gate=cotangent, w_down=cotangent)
    return [found[name].astype(getattr(likes, name).dtype) for name in wanted]


def _tangent(
    layer: Layer, wanted: Sequence[str], saved: _Saved, tangents: Sequence[jax.Array]
) -> list[jax.Array]:
    """That of the layer without FP8, at the weights that were saved."""
    routing, given = saved.routing, saved.given._asdict()
    stored = {name: x for name, x in given.items() if isinstance(x, tuple)}
    given |= {name: dequantized(*x).astype(saved.given.x.dtype) for name, x in stored.items()}
    plain = Layer(layer.activation, layer.precision, layer.options)

    def result(*values: jax.Array) -> jax.Array:
        moved = Operands(**given | dict(zip(wanted, values, strict=True)))
        return forward(plain, routing, moved)[0]

    return [jax.jvp(result, [given[name] for name in wanted], list(tangents))[1]]


def _passes(layer: Fp8Layer) -> _Passes:
    return _Passes(layer.activation, layer.precision, layer.options, layer.recipe)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply(
    layer: Fp8Layer, routing: Routing, given: Operands, stored: Mapping[str, Any]
) -> jax.Array:
    return call_pruned(lambda: _forward(_passes(layer), (), routing, given, stored)[0])[0]


def _jvp(layer: Fp8Layer, primals: Sequence[Any], changes: Any) -> Any:
    (routing, given, stored), tangents = primals, unless_zero(changes[1])
    if jax.tree.leaves(tangents.constants):
        (leaves, structure), given_changes = jax.tree.flatten(given), jax.tree.leaves(changes[1])
        moving = {i: x for i, x in enumerate(given_changes) if not isinstance(x, SymbolicZero)}

        def by_products(*leaves: jax.Array) -> jax.Array:
            return forward(layer, routing, jax.tree.unflatten(structure, leaves))[0]

        at = [leaves[i] for i in moving]
        return jax.jvp(of_chosen(by_products, leaves, [*moving]), at, [*moving.values()])
    named = {name: x for name, x in tangents._asdict().items() if jax.tree.leaves(x)}
    own, wanted = _passes(layer), list(named)
    result, saved = _forward(own, wanted, routing, given, stored)
    passes = (functools.partial(x, own, wanted) for x in (_tangent, _backward))
    return result, linear_in(list(named.values()), saved, *passes)[0]


_apply.defjvp(_jvp, symbolic_zeros=True)
