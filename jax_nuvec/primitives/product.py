"""The primitive behind every product, with its derivative and batching rules."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding

from jax_nuvec.primitives import lowering
from jax_nuvec.primitives.contraction import Contraction, Labels, positions
from jax_nuvec.primitives.parameters import Epilogue, Product, sum_dtype
from jax_nuvec.primitives.reference import reference

product_p = Primitive("nuvec_product")
"""Takes `a`, `b` and the epilogue's inputs, which have the result's rank and broadcast to it."""


def _common_dtype(a: np.dtype, b: np.dtype, result: np.dtype) -> np.dtype:
    """Inexact types meet in one that holds both. With an integer, lax converts to the result's."""
    if not (jnp.issubdtype(a, jnp.inexact) and jnp.issubdtype(b, jnp.inexact)):
        return result
    narrow, wide = sorted((a, b), key=lambda dtype: dtype.itemsize)
    return wide if narrow.itemsize < wide.itemsize <= 4 else sum_dtype(a, b)


def _vary_alike(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside shard_map, the cast's transpose is what sums a replicated operand's gradient."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    union = frozenset().union(*varying)
    return [
        x if axes == union else lax.pcast(x, tuple(sorted(union - axes, key=str)), to="varying")
        for x, axes in zip(operands, varying, strict=True)
    ]


def _shard_like_result(x: jax.Array, sharding: NamedSharding | None) -> jax.Array:
    """Otherwise an input's own sharding would override `out_sharding`, or clash with it."""
    if sharding is None or not any(jax.typeof(x).sharding.spec.partitions):
        return x
    axes = zip(sharding.spec.partitions, x.shape, strict=False)
    return jax.reshard(x, sharding.update(spec=[None if n == 1 else axis for axis, n in axes]))


def multiply(product: Product, a: jax.Array, b: jax.Array, *inputs: jax.Array) -> jax.Array:
    """Binds the primitive, once the operands agree in dtype, rank and varying axes."""
    if a.dtype != b.dtype:
        dtype = _common_dtype(a.dtype, b.dtype, product.dtype)
        a, b = lax.convert_element_type(a, dtype), lax.convert_element_type(b, dtype)
    rank = len(product.contraction.result)
    ranked = (lax.expand_dims(x, range(rank - x.ndim)) if x.ndim < rank else x for x in inputs)
    sharded = (_shard_like_result(x, product.out_sharding) for x in ranked)
    return product_p.bind(*_vary_alike([a, b, *sharded]), product=product)


@functools.lru_cache(maxsize=1024)
def _jitted(product: Product) -> Callable[..., jax.Array]:
    def nuvec_product(*operands: jax.Array) -> jax.Array:
        return product_p.bind(*operands, product=product)

    return jax.jit(nuvec_product)


def _run_eagerly(*operands: jax.Array, product: Product) -> jax.Array:
    with jax.disable_jit(False):
        return _jitted(product)(*operands)


def _abstract_eval(*operands: Any, product: Product) -> Any:
    (aval,) = jax.make_jaxpr(functools.partial(reference, product=product))(*operands).out_avals
    return aval.update(weak_type=product.weak_type)


def _derived(product: Product, **changes: Any) -> Product:
    """A product that a derivative needs. What was forced for measuring does not reach it."""
    options = replace(product.options, tile=None, split_k=None)
    return replace(product, options=options, weak_type=False, **changes)


def _bare_sum(product: Product, a: jax.Array, b: jax.Array) -> jax.Array:
    """What the epilogue sees."""
    dtype = sum_dtype(a.dtype, product.dtype)
    return multiply(replace(product, epilogue=Epilogue(), dtype=dtype), a, b)


def _scale_of(product: Product, inputs: Sequence[Any]) -> tuple[Epilogue, list[Any]]:
    """The part of the epilogue that multiplies the sum."""
    if "alpha" not in product.epilogue.inputs:
        return Epilogue(), []
    return Epilogue(("alpha",)), [inputs[product.epilogue.inputs.index("alpha")]]


def _epilogue_of(
    product: Product, total: jax.Array, inputs: Sequence[Any], chosen: Sequence[int]
) -> Callable[..., jax.Array]:
    """The epilogue as a function of the chosen inputs alone."""

    def apply(*values: jax.Array) -> jax.Array:
        given = dict(zip(chosen, values, strict=True))
        merged = (given.get(i, x) for i, x in enumerate(inputs))
        return product.epilogue.apply(total, *merged).astype(product.dtype)

    return apply


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, product: Product) -> tuple[Any, Any]:
    result = product_p.bind(*primals, product=product)
    if not jnp.issubdtype(product.dtype, jnp.inexact):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    (a, b, *inputs), (da, db, *input_tangents) = primals, tangents
    epilogue, scale = _scale_of(product, inputs)
    linear = _derived(product, epilogue=epilogue)
    terms = []
    if not isinstance(da, ad.Zero):
        terms.append(multiply(linear, da, b, *scale))
    if not isinstance(db, ad.Zero):
        terms.append(multiply(linear, a, db, *scale))
    if moving := [
        i for i, tangent in enumerate(input_tangents) if not isinstance(tangent, ad.Zero)
    ]:
        # Only alpha's derivative depends on the sum.
        needs_sum = any(product.epilogue.inputs[i] == "alpha" for i in moving)
        wide = sum_dtype(a.dtype, product.dtype)
        total = _bare_sum(linear, a, b) if needs_sum else jnp.zeros_like(result, wide)
        apply = _epilogue_of(product, total, inputs, moving)
        at, along = ([values[i] for i in moving] for values in (inputs, input_tangents))
        terms.append(jax.jvp(apply, at, along)[1])
    # An input may be sharded where the product is not, and the tangent must be like the result.
    sharding = jax.typeof(result).sharding
    if sharding.mesh.explicit_axes and inputs:
        terms = [jax.reshard(term, sharding) for term in terms]
    return result, functools.reduce(ad.add_jaxvals, terms)


def _relabelled(x: jax.Array, old: Labels, new: Labels) -> jax.Array | None:
    """`x` laid out to broadcast along other axes; None if it varies along one that they lack."""
    sizes = {label: size for label, size in zip(old, x.shape, strict=True) if size != 1}
    if not sizes.keys() <= set(new):
        return None
    order = positions(tuple(label for label in new if label in sizes), tuple(sizes))
    return x.squeeze().transpose(order).reshape([sizes.get(label, 1) for label in new])


def _operand_cotangent(
    product: Product, cotangent: jax.Array, a: Any, b: Any, inputs: Sequence[Any]
) -> jax.Array:
    """For whichever of `a` and `b` is undefined."""
    labels, is_for_a = product.contraction, ad.is_undefined_primal(a)
    aval = (a if is_for_a else b).aval.to_ct_aval()
    epilogue, scale = _scale_of(product, inputs)
    if scale:
        alpha = _relabelled(scale[0], labels.result, labels.a if is_for_a else labels.b)
        if alpha is None:
            # Under vmap, alpha may vary along an axis that this product sums over.
            cotangent, epilogue = scale[0] * cotangent.astype(scale[0].dtype), Epilogue()
        scale = [] if alpha is None else [alpha]
    if is_for_a:
        operands, contraction = (cotangent, b), Contraction(labels.result, labels.b, labels.a)
    else:
        operands, contraction = (a, cotangent), Contraction(labels.a, labels.result, labels.b)
    # An operand that was never placed has no mesh of its own.
    mesh = jax.typeof(cotangent).sharding.mesh
    transposed = _derived(
        product,
        contraction=contraction,
        dtype=cotangent.dtype if jnp.iscomplexobj(cotangent) else aval.dtype,
        out_sharding=aval.sharding.update(mesh=mesh) if mesh.explicit_axes else None,
        epilogue=epilogue,
    )
    result = multiply(transposed, *operands, *scale)
    return (result if jnp.iscomplexobj(aval) else jnp.real(result)).astype(aval.dtype)


def _transpose(cotangent: Any, a: Any, b: Any, *inputs: Any, product: Product) -> list[Any]:
    cotangents: list[Any] = [None] * (2 + len(inputs))
    if isinstance(cotangent, ad.Zero):
        return cotangents
    is_linear = list(map(ad.is_undefined_primal, (a, b)))
    if any(is_linear):
        cotangents[is_linear.index(True)] = _operand_cotangent(product, cotangent, a, b, inputs)
    # Derivatives never leave an input undefined, but jax.linear_transpose can.
    if chosen := [i for i, x in enumerate(inputs) if ad.is_undefined_primal(x)]:
        zeros = jnp.zeros_like(cotangent, sum_dtype(product.dtype))
        total = zeros if any(is_linear) else _bare_sum(_derived(product), a, b)
        origin = (ad.zeros_like_aval(inputs[i].aval) for i in chosen)
        _, pull_back = jax.vjp(_epilogue_of(product, total, inputs, chosen), *origin)
        for i, value in zip(chosen, pull_back(cotangent), strict=True):
            cotangents[2 + i] = value
    return cotangents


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
    if a_axis is None and b_axis is None:
        total = lax.expand_dims(_bare_sum(product, a, b), [0])
        return product.epilogue.apply(total, *inputs).astype(product.dtype), 0
    if (sharding := product.out_sharding) is not None:
        partitions = axis_data.explicit_mesh_axis, *sharding.spec.partitions
        sharding = sharding.update(spec=sharding.spec.update(partitions=partitions))
    contraction = product.contraction.mapped(a_axis, b_axis)
    return multiply(
        replace(product, contraction=contraction, out_sharding=sharding), a, b, *inputs
    ), 0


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
ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
batching.fancy_primitive_batchers[product_p] = _batch
# The rule looks beyond the types of its operands, so JAX must not reuse what it emits.
mlir.register_lowering(product_p, _lower, cacheable=False)
