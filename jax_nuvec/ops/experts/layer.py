"""A layer's forward and backward passes, as fused ragged products.

The router's weight scales the hidden activation, so a token's result is a plain sum of rows, and
the weight's gradient is a row sum in the backward epilogue. No expert's result is saved.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from jax_nuvec.epilogue.evaluation import vary_like, widened
from jax_nuvec.epilogue.replay import evaluate_jaxpr
from jax_nuvec.gemm.problem import Rest
from jax_nuvec.ops.base.contraction import Contraction
from jax_nuvec.ops.base.precision import Precision
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.dot.primitive import multiply as multiply_dense
from jax_nuvec.ops.dot.reference import Product
from jax_nuvec.ops.experts.products import SummedProducts, WeightGradients
from jax_nuvec.ops.experts.routing import Routing
from jax_nuvec.ops.gather_sum.primitive import gather_sum
from jax_nuvec.ops.ragged.fused import Fused, multiply_traced
from jax_nuvec.ops.ragged.groups import ALIGNED_WIDTH, Grouping, PerGroup, expanded, search
from jax_nuvec.ops.ragged.primitive import multiply
from jax_nuvec.ops.ragged.reference import Form, RaggedProduct

_BY_EACH_ROW = Contraction((0, 1), (2, 1), (0, 2))


class Operands(NamedTuple):
    """What a layer can be differentiated by. Those that it lacks are None."""

    x: Any
    weights: Any
    """The router's, tokens × choices, in the accumulators' dtype."""
    w_up: Any
    w_gate: Any
    w_down: Any
    b_up: Any
    b_gate: Any
    b_down: Any
    constants: Any
    """A list of what the activation closes over."""

    @property
    def inner(self) -> list[tuple[str, str]]:
        """The names of each weight before the activation, and of its bias."""
        return [("w_up", "b_up"), ("w_gate", "b_gate")][: 1 + (self.w_gate is not None)]


@dataclass(frozen=True, eq=False)
class Layer:
    activation: Jaxpr
    """From one row's pre-activations, `up` and then any gate, to its hidden values."""
    precision: Precision
    options: Options

    def activate(self, constants: Sequence[jax.Array], *preactivations: jax.Array) -> jax.Array:
        def of_row(*row: jax.Array) -> jax.Array:
            return evaluate_jaxpr(self.activation, constants, *row)[0]

        return jax.vmap(of_row)(*preactivations)

    def product(self, bare: RaggedProduct, **fields: Any) -> Fused:
        return Fused.like(bare, **fields)

    def fused(
        self,
        form: Form,
        factors: Sequence[Any],
        grouping: Grouping,
        epilogue: Callable[[list[jax.Array], Any], list[jax.Array]],
        operands: Any,
        **fields: Any,
    ) -> list[jax.Array]:
        """`epilogue` takes the accumulators, and the pytree of operands with a row for each row."""
        a, w = factors[:2]
        rows, wide = (a if grouping.tokens is None else grouping.tokens).shape[0], widened(a.dtype)
        given, structure = jax.tree.flatten(operands, lambda x: isinstance(x, PerGroup))
        per_group = {i: x.values for i, x in enumerate(given) if isinstance(x, PerGroup)}
        for i, values in per_group.items():
            given[i] = expanded(values, grouping.sizes, rows, self.options)
        shape = rows, w.shape[2 if form is Form.NN else 1]
        acc = jax.typeof(grouping.sizes).update(shape=shape, dtype=wide)
        traced = jax.make_jaxpr(
            lambda accs, arrays: epilogue(accs, jax.tree.unflatten(structure, arrays))
        )([acc] * (len(factors) - 1), given)
        bare = RaggedProduct(form, self.precision, a.dtype, self.options)
        product = self.product(bare, gathers=grouping.tokens is not None, **fields)
        return multiply_traced(product, traced, factors, given, per_group, grouping)

    def combined(
        self, routing: Routing, activated: Any, share: jax.Array, given: Operands
    ) -> jax.Array:
        """The last product, and each token's sum of its rows."""

        def biased(accs: list[jax.Array], operands: Any) -> list[jax.Array]:
            share, bias = operands
            return accs if bias is None else [accs[0] + share * bias.astype(share.dtype)]

        factors, operands = [activated, given.w_down], (share, _per_group(given.b_down))
        (rows,) = self.fused(
            Form.NN, factors, Grouping(routing.sizes), biased, operands, rest=Rest.SKIPPED
        )
        return gather_sum(rows, routing.rows, routing.tokens, self.options)


def _per_group(bias: jax.Array | None) -> PerGroup | None:
    return None if bias is None else PerGroup(bias)


@jax.numpy_rank_promotion("allow")
def hidden_rows(layer: Layer, routing: Routing, share: jax.Array, given: Operands) -> list[Any]:
    """The hidden values times their shares, and then the pre-activations."""

    def hidden(accs: list[jax.Array], operands: Any) -> list[jax.Array]:
        share, biases, constants = operands
        pairs = zip(accs, biases, strict=True)
        preactivations = [x if bias is None else x + bias.astype(x.dtype) for x, bias in pairs]
        return [layer.activate(constants, *preactivations) * share, *preactivations]

    factors = [given.x, *(getattr(given, w) for w, _ in given.inner)]
    operands = share, [_per_group(getattr(given, b)) for _, b in given.inner], given.constants
    return layer.fused(Form.NN, factors, routing.gathering, hidden, operands)


@jax.numpy_rank_promotion("allow")
def forward(layer: Layer, routing: Routing, given: Operands) -> list[jax.Array]:
    """The result, and then the pre-activations, which are written only if they are read."""
    share = routing.by_rows(given.weights)
    activated, *saved = hidden_rows(layer, routing, share, given)
    return [layer.combined(routing, activated, share, given), *saved]


def of_last_bias(
    layer: Layer, routing: Routing, given: Operands, cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Its gradient, and what it adds to that of the router's weights."""
    dtype, wide = cotangent.dtype, given.weights.dtype
    share = routing.by_rows(given.weights).astype(dtype).repeat(ALIGNED_WIDTH, 1)
    product = WeightGradients(layer.precision, wide, layer.options)
    (of_bias,) = product.bind(cotangent, share, *routing.gathering.operands)
    dense = Product(_BY_EACH_ROW, layer.precision, wide, None, layer.options)
    by_expert = multiply_dense(dense, cotangent, given.b_down)
    experts = search(routing.sizes.cumsum(), routing.rows, "right")
    chosen = jnp.take_along_axis(by_expert, experts, 1, mode="clip")
    return of_bias[..., 0], jnp.where(routing.rows >= 0, chosen, 0)


def _of_x(
    layer: Layer, routing: Routing, given: Operands, slopes: Sequence[jax.Array]
) -> jax.Array:
    if given.w_gate is None:
        factors, grouping = [slopes[0], given.w_up], Grouping(routing.sizes)
        (rows,) = layer.fused(Form.NT, factors, grouping, lambda x, _: x, (), rest=Rest.SKIPPED)
    else:
        product = SummedProducts(layer.precision, given.x.dtype, layer.options)
        (rows,) = product.bind(slopes[0], given.w_up, slopes[1], given.w_gate, routing.sizes)
    return gather_sum(rows, routing.rows, routing.tokens, layer.options)


@jax.numpy_rank_promotion("allow")
def slopes_of(
    layer: Layer, routing: Routing, given: Operands, saved: Sequence[jax.Array], cotangent: Any
) -> list[jax.Array]:
    """The cotangents of the pre-activations, the hidden rows again, and each share's cotangent."""
    wide = given.weights.dtype

    def derivative(accs: list[jax.Array], operands: Any) -> list[jax.Array]:
        (acc,), (share, preactivations, constants) = accs, operands
        hidden, pull_back = jax.vjp(
            lambda *x: layer.activate(constants, *x), *(x.astype(wide) for x in preactivations)
        )
        return [*pull_back(acc * share), hidden * share, acc * hidden]

    operands = routing.by_rows(given.weights), list(saved), given.constants
    return layer.fused(
        Form.NT, [cotangent, given.w_down], routing.gathering, derivative, operands, row_sums=1
    )


def small_gradients(
    layer: Layer,
    routing: Routing,
    given: Operands,
    cotangent: jax.Array,
    slopes: Sequence[jax.Array],
    of_shares: jax.Array,
) -> dict[str, jax.Array]:
    """Those of the router's weights and of the biases, by name."""
    found = {"weights": routing.by_choices(of_shares)}
    if given.b_down is not None:
        found["b_down"], more = of_last_bias(layer, routing, given, cotangent)
        found["weights"] += more
    (ones,) = vary_like([jnp.ones((of_shares.shape[0], ALIGNED_WIDTH), given.x.dtype)], of_shares)
    for (_, b), slope in zip(given.inner, slopes, strict=True):
        summing = RaggedProduct(Form.TN, layer.precision, given.weights.dtype, layer.options)
        found[b] = multiply(summing, ones, slope, routing.sizes)[:, 0]
    return found


@jax.numpy_rank_promotion("allow")
def backward(
    layer: Layer,
    routing: Routing,
    given: Operands,
    saved: Sequence[jax.Array],
    cotangent: jax.Array,
    wanted: Collection[str],
) -> dict[str, jax.Array]:
    """The gradients of the operands that are `wanted`, by name."""
    layer = replace(layer, options=replace(layer.options, tile=None, split_k=None))
    *slopes, activated, of_shares = slopes_of(layer, routing, given, saved, cotangent)
    found = small_gradients(layer, routing, given, cotangent, slopes, of_shares)
    gradients = WeightGradients(layer.precision, given.x.dtype, layer.options)
    transposed = replace(gradients, is_transposed=True)
    (found["w_down"],) = transposed.bind(cotangent, activated, *routing.gathering.operands)
    inner = {w: x for (w, _), x in zip(given.inner, slopes, strict=True) if w in wanted}
    if inner:
        found |= zip(
            inner,
            gradients.bind(given.x, *inner.values(), *routing.gathering.operands),
            strict=True,
        )
    found["x"] = _of_x(layer, routing, given, slopes)
    return {name: found[name].astype(getattr(given, name).dtype) for name in wanted}
