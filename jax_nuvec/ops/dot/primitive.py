"""The dense product's primitive. It takes `Operands`, and gives one result for each output."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import partial_eval
from jax.sharding import NamedSharding

from jax_nuvec.epilogue.evaluation import to_front, vary_like
from jax_nuvec.ops.base.lowering import NoKernel, NoShardedKernel, refuse_fall_back
from jax_nuvec.ops.base.precision import in_product_dtypes
from jax_nuvec.ops.base.primitive import dce_rule, define, types_of
from jax_nuvec.ops.dot import absorption
from jax_nuvec.ops.dot.lowering import UNREDUCED, ProductLowering
from jax_nuvec.ops.dot.reference import NO_EPILOGUE, Product, reference
from jax_nuvec.runtime.device import attached_device


def shard_like_result(x: jax.Array, sharding: NamedSharding | None, rank: int) -> jax.Array:
    """Otherwise an input's own sharding would override `out_sharding`, or clash with it."""
    if sharding is None or x.ndim > rank or not any(jax.typeof(x).sharding.spec.partitions):
        return x
    padded = [*sharding.spec.partitions, *[None] * rank][:rank]
    axes = zip(padded[rank - x.ndim :], x.shape, strict=True)
    return jax.reshard(x, sharding.update(spec=[None if n == 1 else axis for axis, n in axes]))


@functools.singledispatch
def all_outputs(product: Product, *operands: jax.Array) -> list[jax.Array]:
    """First makes the operands agree in dtype, rank and varying axes. FP8 registers its own."""
    a, (b, *gates), inputs = product.named(operands)
    a, b = in_product_dtypes(a, b, product.dtype)
    rank = len(product.contraction.result)
    ranked = (lax.expand_dims(x, range(rank - x.ndim)) if x.ndim < rank else x for x in inputs)
    sharded = [shard_like_result(x, product.out_sharding, rank) for x in ranked]
    factors = vary_like([a, b, *(gate.astype(b.dtype) for gate in gates)], *sharded)
    return product_p.bind(*factors, *sharded, product=product)


def multiply(product: Product, *operands: jax.Array) -> jax.Array:
    return all_outputs(product, *operands)[0]


def preactivations(product: Product, a: jax.Array, *weights: jax.Array) -> list[jax.Array]:
    """The accumulators, as an epilogue in XLA takes them."""
    bare, labels = product.bare(a.dtype), product.contraction
    if (axis := product.pair_axis) is None:
        return [multiply(bare, a, weight) for weight in weights]
    # Before the next of b's own axes, as in the product that the pair was cut from.
    pair = max(labels.a + labels.b) + 1
    later = [labels.result.index(x) for x in labels.b[axis:] if x in labels.b_only]
    place = later[0] if later else len(labels.result)
    whole = labels._replace(
        b=(*labels.b[:axis], pair, *labels.b[axis:]),
        result=(*labels.result[:place], pair, *labels.result[place:]),
    )
    both = multiply(replace(bare, contraction=whole), a, weights[0])
    return [x.squeeze(place) for x in lax.split(both, [1, 1], place)]


def unfused(*operands: jax.Array, product: Product) -> list[jax.Array]:
    """Its results, with every epilogue in XLA."""
    a, weights, inputs = product.named(operands)
    accumulators = preactivations(product, a, *weights)
    outputs = product.outputs[:1] if product.saved else product.outputs
    values = [x.apply(*accumulators, *inputs) for x in outputs]
    results = [x.astype(product.dtype) for x in values + accumulators[: len(product.saved)]]
    return [jnp.stack(results[:2], -2), *results[2:]] if product.stacks_pair else results


def _apart(*operands: jax.Array, product: Product) -> list[jax.Array]:
    """What a compound product means: plainer products."""
    if not product.has_gate or product.is_forked or product.pair_axis is not None:
        return unfused(*operands, product=product)
    a, (b, gate_weight), inputs = product.named(operands)
    gate = multiply(product.bare(a.dtype), a, gate_weight)
    ungated = replace(product, has_gate=False, outputs=product.outputs[:2])
    results = all_outputs(ungated, a, b, gate, *inputs)
    return [*results, gate.astype(product.dtype)] if product.saved else results


class _Lowering(ProductLowering):
    """A compound product falls back to its parts, each of which may still have a kernel."""

    def check_fall_back(self, why: NoKernel) -> None:
        if not self.how.is_compound:
            super().check_fall_back(why)

    def for_cuda(self) -> Any:
        return absorption.placeholder(self) or super().for_cuda()

    def in_xla(self, reason: str) -> Any:
        return self.inline(_apart) if self.how.is_compound else super().in_xla(reason)


def _abstract_eval(*operands: Any, product: Product) -> list[Any]:
    definition = _apart if product.is_compound else reference
    result, *saved = types_of(definition, *operands, product=product)
    return [result.update(weak_type=product.weak_type), *saved]


def _batch(
    axis_data: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], *, product: Product
) -> tuple[list[jax.Array], Sequence[int | None]]:
    """An axis that one operand lacks becomes a free axis of the other: nothing is broadcast."""
    (a, weights, inputs), mapped = product.named(operands), product.named(axes)
    only_inputs = all(axis is None for axis in (mapped.a, *mapped.weights))
    result_axes: list[int | None] = [0] * (len(product.outputs) - product.stacks_pair)
    if only_inputs and product.saved:
        result_axes[1:] = [None] * len(product.saved)
    if product.is_compound and (only_inputs or len(set(mapped.weights)) > 1):
        apart = functools.partial(_apart, product=product)
        return jax.vmap(apart, tuple(axes), result_axes)(*operands), result_axes
    are_mapped = [not only_inputs] * len(weights) + [axis is not None for axis in mapped.inputs]
    outputs = tuple(output.mapped(are_mapped) for output in product.outputs)
    leading = map(to_front, inputs, mapped.inputs)
    if only_inputs:
        accumulator = to_front(multiply(product.bare(a.dtype), a, *weights), None)
        return [outputs[0].apply(accumulator, *leading).astype(product.dtype)], result_axes
    if (sharding := product.out_sharding) is not None:
        partitions = axis_data.explicit_mesh_axis, *sharding.spec.partitions
        sharding = sharding.update(spec=sharding.spec.update(partitions=partitions))
    b_axis = mapped.b
    if product.pair_axis is not None and b_axis is not None:
        is_before = b_axis <= product.pair_axis
        product = replace(product, pair_axis=product.pair_axis + is_before)
        b_axis -= not is_before
    labels = product.contraction.mapped(mapped.a, b_axis)
    product = replace(product, contraction=labels, out_sharding=sharding, outputs=outputs)
    return all_outputs(product, a, *weights, *leading), result_axes


def _keeping(product: Product, used: Sequence[bool]) -> Product | None:
    """The forward pass of a checkpoint reads no saved pre-activation."""
    if product.saved and not any(used[1:]):
        return replace(product, outputs=product.outputs[:1])
    if not product.is_forked:
        return None
    outputs = compress(product.outputs, [used[0]] * product.stacks_pair + list(used))
    return replace(product, outputs=tuple(outputs), stacks_pair=product.stacks_pair and used[0])


def _is_unreduced(*operands: Any, product: Product) -> bool:
    """From JAX 0.12 on no lowering may see an unreduced type, so such a product becomes lax."""
    sharding = product.out_sharding
    if product.is_compound or sharding is None or not sharding.spec.unreduced:
        return False
    return _abstract_eval(*operands, product=product)[0].is_high


def _rewrite_unreduced(*operands: jax.Array, product: Product) -> list[jax.Array]:
    if product.options.target or attached_device():
        avals = list(map(jax.typeof, operands[:2]))
        refuse_fall_back(_Lowering.work, avals, product.options, NoShardedKernel(UNREDUCED))
    return [reference(*operands, product=product)]


product_p = define(
    "nuvec_product",
    _Lowering,
    _batch,
    abstract_eval=_abstract_eval,
    multiple_results=True,
    for_eager_calls=lambda product: {"product": product.primal},
)
partial_eval.dce_rules[product_p] = dce_rule(_keeping)
product_p.is_high = _is_unreduced  # type: ignore[method-assign]
product_p.to_lojax = _rewrite_unreduced  # type: ignore[method-assign]
absorption.ABSORBERS[product_p.name] = absorption.Absorber(
    lambda eqn: eqn.params["product"].outputs == NO_EPILOGUE and len(eqn.invars) == 2,
    lambda product, outputs, factors, inputs: all_outputs(
        replace(product, outputs=outputs), *factors, *inputs
    ),
)
