"""A region as a call of our product."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jax_nuvec.epilogue.rounding import rounded_p
from jax_nuvec.epilogue.translation import Translation, sub_jaxpr
from jax_nuvec.ops.base.contraction import Contraction
from jax_nuvec.ops.dot.primitive import all_outputs
from jax_nuvec.ops.dot.reference import Product
from jax_nuvec.ops.ragged.fused import Fused
from jax_nuvec.ops.ragged.reference import as_row_counts
from jax_nuvec.transforms.accelerate.fusion.graph import Graph, is_constraint, is_plain_rounding
from jax_nuvec.transforms.accelerate.fusion.region import Region


def _for_kernel(eqn: JaxprEqn) -> JaxprEqn:
    if is_constraint(eqn):
        return eqn.replace(primitive=lax.copy_p, params={})
    return eqn.replace(primitive=rounded_p, params={}) if is_plain_rounding(eqn) else eqn


def _body(
    like: Jaxpr, graph: Graph, steps: Sequence[int], takes: Sequence[Any], gives: Sequence[Any]
) -> Jaxpr:
    return sub_jaxpr(like, takes, gives, [_for_kernel(graph.eqns[index]) for index in steps])


def _with_pair_axis(product: Product, region: Region, b: jax.Array) -> tuple[Product, jax.Array]:
    """Gives the halves of a packed weight an axis of their own."""
    assert region.halves
    label, labels = region.halves.label, product.contraction
    axis, kept = labels.b.index(label), []
    if region.accs[0].aval.ndim == len(labels.result):
        kept = [b.shape[axis] // 2]
    else:
        labels = Contraction(*(tuple(x for x in side if x != label) for side in labels))
    paired = lax.reshape(b, (*b.shape[:axis], 2, *kept, *b.shape[axis + 1 :]))
    return replace(product, contraction=labels, pair_axis=axis), paired


def _half_of(bias: jax.Array, region: Region, half: int) -> jax.Array:
    assert region.halves
    if not bias.ndim:
        return bias
    axis = region.contraction.result.index(region.halves.label)
    own = lax.split(bias, [size // 2] * 2, axis)[half] if (size := bias.shape[axis]) > 1 else bias
    return own if region.accs[0].aval.ndim == bias.ndim else own.squeeze(axis)


def _from_bare_halves(
    like: Jaxpr, graph: Graph, region: Region, body: Jaxpr, arrays: Sequence[jax.Array]
) -> tuple[ClosedJaxpr, list[jax.Array]]:
    """The epilogue, with what precedes the cut done to each half, and the arrays that it takes."""
    assert region.halves
    before, names = region.halves.before, region.biases(graph)
    biases = [[_half_of(x, region, i) for x in arrays[: len(names)]] for i in (0, 1)]

    def finished(acc: jax.Array, addends: Sequence[jax.Array]) -> jax.Array:
        values = dict(zip((region.acc, *names), (acc, *addends), strict=True))
        for eqn in (_for_kernel(graph.eqns[index]) for index in before):
            operands = (x.val if hasattr(x, "val") else values[x] for x in eqn.invars)
            acc = values[eqn.outvars[0]] = eqn.primitive.bind(*operands, **eqn.params)
        return acc

    def epilogue(accs: Any, addends: Any, inputs: Any) -> Any:
        return jax.core.eval_jaxpr(body, [], *map(finished, accs, addends), *inputs)

    inputs = arrays[len(names) :]
    traced = jax.make_jaxpr(epilogue)([x.aval for x in region.accs], biases, inputs)
    return traced, [*biases[0], *biases[1], *inputs]


def _bind(product: Product, *operands: jax.Array) -> list[jax.Array]:
    return (
        product.bind(*operands) if isinstance(product, Fused) else all_outputs(product, *operands)
    )


def run_region(
    like: Jaxpr, graph: Graph, region: Region, product: Product, *reads: jax.Array
) -> list[jax.Array]:
    """The values that it defines. `product` has no epilogue yet. Raises `Untranslatable`."""
    (a, *weights), arrays = reads[: len(region.operands)], list(reads[len(region.operands) :])
    sizes = [as_row_counts(arrays.pop(), len(a))] if region.is_ragged else []
    if not region.epilogue:
        return _bind(product, a, *weights, *sizes)
    saves_accs = region.results[1:] == region.accs and not region.halves
    results = region.results[:1] if saves_accs else region.results
    body = _body(like, graph, region.epilogue, [*region.accs, *region.inputs(graph)], results)
    closed = ClosedJaxpr(body, ())
    if region.halves:
        closed, arrays = _from_bare_halves(like, graph, region, body, arrays)
        product, paired = _with_pair_axis(product, region, weights[0])
        weights = [paired] * 2
    translation = Translation(closed, len(region.accs), keeps_names=True)
    product = replace(
        product.gated() if len(weights) > 1 else product,
        outputs=translation.epilogues,
        has_names=translation.has_names,
        stacks_pair=region.joined is not None,
    )
    product = product.saving_preactivations() if saves_accs else product
    values = _bind(product, a, *weights, *translation.inputs(*arrays), *sizes)
    # Element-wise steps keep a sharding, so the one constraint among them holds for their results.
    steps = *region.epilogue, *(region.halves.before if region.halves else ())
    constraint = next(filter(is_constraint, (graph.eqns[index] for index in steps)), None)
    for i, var in enumerate(region.defines):
        values[i] = lax.reshape(values[i], var.aval.shape)
        if constraint and var.aval.ndim == constraint.outvars[0].aval.ndim:
            values[i] = constraint.primitive.bind(values[i], **constraint.params)
    return values
