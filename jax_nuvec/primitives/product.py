"""The primitive behind every product: its types, its batching rule and its way to the lowering."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding

from jax_nuvec.primitives import lowering
from jax_nuvec.primitives.epilogue import vary_like
from jax_nuvec.primitives.parameters import Product, sum_dtype
from jax_nuvec.primitives.reference import reference

product_p = Primitive("nuvec_product")
"""Takes `a`, `b` and the epilogue's inputs, which have the result's rank and broadcast to it."""


def _common_dtype(a: np.dtype, b: np.dtype, result: np.dtype) -> np.dtype:
    """Inexact types meet in one that holds both. With an integer, lax converts to the result's."""
    if not (jnp.issubdtype(a, jnp.inexact) and jnp.issubdtype(b, jnp.inexact)):
        return result
    narrow, wide = sorted((a, b), key=lambda dtype: dtype.itemsize)
    return wide if narrow.itemsize < wide.itemsize <= 4 else sum_dtype(a, b)


def shard_like_result(x: jax.Array, sharding: NamedSharding | None, rank: int) -> jax.Array:
    """Otherwise an input's own sharding would override `out_sharding`, or clash with it."""
    if sharding is None or x.ndim > rank or not any(jax.typeof(x).sharding.spec.partitions):
        return x
    padded = [*sharding.spec.partitions, *[None] * rank][:rank]
    axes = zip(padded[rank - x.ndim :], x.shape, strict=True)
    return jax.reshard(x, sharding.update(spec=[None if n == 1 else axis for axis, n in axes]))


def multiply(product: Product, a: jax.Array, b: jax.Array, *inputs: jax.Array) -> jax.Array:
    """Binds the primitive, once the operands agree in dtype, rank and varying axes."""
    if a.dtype != b.dtype:
        dtype = _common_dtype(a.dtype, b.dtype, product.dtype)
        a, b = lax.convert_element_type(a, dtype), lax.convert_element_type(b, dtype)
    rank = len(product.contraction.result)
    ranked = (lax.expand_dims(x, range(rank - x.ndim)) if x.ndim < rank else x for x in inputs)
    sharded = [shard_like_result(x, product.out_sharding, rank) for x in ranked]
    return product_p.bind(*vary_like([a, b], *sharded), *sharded, product=product)


@functools.lru_cache(maxsize=1024)
def _jitted(product: Product) -> Callable[..., jax.Array]:
    def nuvec_product(*operands: jax.Array) -> jax.Array:
        return product_p.bind(*operands, product=product)

    return jax.jit(nuvec_product)


def _run_eagerly(*operands: jax.Array, product: Product) -> jax.Array:
    with jax.disable_jit(False):
        return _jitted(replace(product, epilogue=product.epilogue.primal))(*operands)


def _abstract_eval(*operands: Any, product: Product) -> Any:
    (aval,) = jax.make_jaxpr(functools.partial(reference, product=product))(*operands).out_avals
    return aval.update(weak_type=product.weak_type)


def _batch(
    axis_data: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], *, product: Product
) -> tuple[jax.Array, int | None]:
    """An axis that one operand lacks becomes a free axis of the other: nothing is broadcast."""
    if all(axis is None for axis in axes):
        return product_p.bind(*operands, product=product), None
    (a, b, *inputs), (a_axis, b_axis, *input_axes) = operands, axes
    inputs = [
        lax.expand_dims(x, [0]) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(inputs, input_axes, strict=True)
    ]
    is_sum_mapped = a_axis is not None or b_axis is not None
    epilogue = product.epilogue.mapped([is_sum_mapped, *(x is not None for x in input_axes)])
    if not is_sum_mapped:
        total = lax.expand_dims(multiply(product.bare(a.dtype), a, b), [0])
        return epilogue.apply(total, *inputs).astype(product.dtype), 0
    if (sharding := product.out_sharding) is not None:
        partitions = axis_data.explicit_mesh_axis, *sharding.spec.partitions
        sharding = sharding.update(spec=sharding.spec.update(partitions=partitions))
    contraction = product.contraction.mapped(a_axis, b_axis)
    mapped = replace(product, contraction=contraction, out_sharding=sharding, epilogue=epilogue)
    return multiply(mapped, a, b, *inputs), 0


def _lower(ctx: Any, *operands: Any, product: Product) -> Any:
    platforms = ctx.platforms or ctx.module_context.platforms
    is_offloaded = getattr(ctx.jaxpr_eqn_ctx, "compute_type", None) == "device_host"
    if is_offloaded or "cuda" not in platforms:
        return lowering.lower_elsewhere(ctx, *operands, product=product)
    if len(platforms) == 1:
        return lowering.lower_for_cuda(ctx, *operands, product=product)
    bind = functools.partial(_multi_platform_p.bind, product=product)
    return mlir.lower_fun(bind, multiple_results=False)(ctx, *operands)


# JAX puts rules for several platforms into one module only if it may cache what they emit.
_multi_platform_p = Primitive("nuvec_multi_platform_product")
_multi_platform_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_multi_platform_p, lowering.lower_elsewhere)
mlir.register_lowering(_multi_platform_p, lowering.lower_for_cuda, platform="cuda")

product_p.def_impl(_run_eagerly)
product_p.def_abstract_eval(_abstract_eval)
batching.fancy_primitive_batchers[product_p] = _batch
# The rule looks beyond the types of its operands, so JAX must not reuse what it emits.
mlir.register_lowering(product_p, _lower, cacheable=False)
