"""A product's derivatives, which are more products."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, set_current_trace
from jax.interpreters import ad, partial_eval

from jax_nuvec.epilogue.evaluation import (
    Epilogue,
    cotangents_of,
    jvp_of,
    tangent_of,
    vary_like,
)
from jax_nuvec.epilogue.translation import FLOATS, Translation, Untranslatable
from jax_nuvec.ops.base.contraction import Contraction, Labels, positions
from jax_nuvec.ops.dot.derivative import Derivative, transpose_of
from jax_nuvec.ops.dot.primitive import all_outputs, multiply, preactivations, product_p, unfused
from jax_nuvec.ops.dot.reference import Product


class _Slope(NamedTuple):
    """An epilogue's derivative by the accumulator, where that is independent of the accumulator."""

    epilogue: Epilogue
    inputs: Sequence[jax.Array]


def _derived(product: Product, epilogue: Epilogue, **changes: Any) -> Product:
    """A product that a derivative needs. A forced tile or split-K does not apply to it."""
    options = replace(product.options, tile=None, split_k=None)
    plain = replace(product.plain((epilogue,)), unfused_dtype=None, why_unfused=None)
    return replace(plain, options=options, symmetry=None, **changes)


def _rounded_epilogue(product: Product) -> Callable[..., jax.Array]:
    return lambda *arguments: product.epilogue.apply(*arguments).astype(product.dtype)


def _trace_tangent(product: Product, types: Sequence[Any], moving: Sequence[int]) -> ClosedJaxpr:
    """Takes the tangents of the moving arguments, and then all the arguments."""

    def tangent(changes: Sequence[jax.Array], arguments: Sequence[jax.Array]) -> jax.Array:
        return tangent_of(
            _rounded_epilogue(product), arguments, dict(zip(moving, changes, strict=True))
        )

    return jax.make_jaxpr(tangent)([types[i].to_tangent_aval() for i in moving], types)


def reads(closed: ClosedJaxpr, argument: int) -> bool:
    jaxpr = closed.jaxpr
    used = partial_eval.dce_jaxpr(jaxpr, True)[1]
    return used[argument % len(jaxpr.invars) - len(jaxpr.invars)]


def _accumulator_type(product: Product, a: Any, b: Any) -> Any:
    return product_p.abstract_eval(a, b, product=product.bare(a.dtype))[0][0]


def _slope(product: Product, accumulator: Any, inputs: Sequence[jax.Array]) -> _Slope | None:
    """None unless a product can apply it as an epilogue, with no rounding lost or added."""
    if product.tangent_dtype != product.dtype:
        return None
    if product.epilogue.is_identity:
        return _Slope(Epilogue(), [])
    traced = _trace_tangent(product, [accumulator, *map(jax.typeof, inputs)], [0])
    if reads(traced, 1):
        return None
    try:
        translation = Translation(traced)
    except Untranslatable:
        return None
    if translation.has_rules:
        return None
    # JAX's own checks refuse None, even for an argument that is never read.
    unread = ad.zeros_like_aval(accumulator) if jax.config.jax_enable_checks else None
    return _Slope(Epilogue(translation.formulas[0]), translation.inputs(unread, *inputs))


def moving_pairs(a: Any, b: Any, da: Any, db: Any) -> list[tuple[Any, Any]]:
    return [x for x in ((da, b), (a, db)) if not any(isinstance(y, ad.Zero) for y in x)]


def _accumulator_tangent(product: Product, pairs: Sequence[tuple[Any, Any]], dtype: Any) -> Any:
    linear = _derived(product, Epilogue(), dtype=product.tangent_dtype)
    return functools.reduce(ad.add_jaxvals, (multiply(linear, *x).astype(dtype) for x in pairs))


def _like(result: jax.Array, terms: Sequence[jax.Array], *, has_inputs: bool = True) -> Any:
    """An input may be sharded where the product is not, and the tangent must be like the result."""
    aval = jax.typeof(result)
    if aval.sharding.mesh.explicit_axes and has_inputs:
        terms = [jax.reshard(term, aval.sharding) for term in terms]
    return functools.reduce(ad.add_jaxvals, terms) if terms else ad.Zero(aval.to_tangent_aval())


def _with_preactivations(
    product: Product, operands: Sequence[jax.Array], *, may_round: bool
) -> list[jax.Array]:
    """The result, and then the pre-activations: if `may_round`, as they would be unfused."""
    dtypes = operands[0].dtype, product.dtype, product.tangent_dtype
    is_wide_enough = product.dtype == jnp.float32 or (may_round and product.dtype == dtypes[-1])
    # A checkpoint saves all of an equation's results or none, and a policy that saves dots should
    # save only the pre-activation.
    if set(dtypes) <= set(FLOATS) and is_wide_enough and not product.is_optional:
        return all_outputs(product.saving_preactivations(), *operands)
    a, weights, inputs = product.named(operands)
    accumulators = preactivations(product, a, *weights)
    return [_rounded_epilogue(product)(*accumulators, *inputs), *accumulators]


def epilogue_tangent(
    product: Product,
    apply: Callable[..., jax.Array],
    arguments: Sequence[Any],
    moving: dict[int, Any],
    in_kernel: Callable[..., jax.Array] | None = None,
) -> jax.Array:
    """A backward pass keeps only its arguments."""
    acc, bias, others = arguments[0], product.epilogue.bias, dict(moving)
    is_on_mesh = any(jax.typeof(x).sharding.mesh.explicit_axes for x in arguments)
    if bias is not None and {0, bias} <= others.keys() and not is_on_mesh:
        # The bias's gradient is then a sum of the pre-activation's, which is written anyway.
        (change,) = vary_like([others.pop(bias).astype(jnp.float32)], acc)
        others[0] = others[0] + jnp.broadcast_to(change, acc.shape).astype(acc.dtype)
    if max(others) <= product.has_gate and not is_on_mesh:
        derivative = Derivative(apply, tuple(others), product.options, in_kernel=in_kernel)
        return derivative.bind(*arguments, *others.values())[0]
    kept = apply if product.is_optional else jax.checkpoint(apply, prevent_cse=False)
    return tangent_of(kept, arguments, moving)


def _jvp_at_preactivations(
    product: Product, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """The kernel saves the pre-activations, and the epilogue is differentiated there."""
    (a, weights, inputs), changes = product.named(primals), product.named(tangents)
    result, *accumulators = _with_preactivations(product, primals, may_round=True)
    count, wide = len(weights), product.bare(a.dtype).dtype
    moving = {
        i: _accumulator_tangent(product, pairs, accumulators[i].dtype)
        for i, (b, db) in enumerate(zip(weights, changes.weights, strict=True))
        if (pairs := moving_pairs(a, b, changes.a, db))
    }
    saved = accumulators[: len(product.saved)]
    saved_tangents = [_like(x, [moving[i]] if i in moving else []) for i, x in enumerate(saved)]
    moving |= {i: x for i, x in enumerate(changes.inputs, count) if not isinstance(x, ad.Zero)}

    def apply(*arguments: jax.Array) -> jax.Array:
        widened = (x.astype(wide) for x in arguments[:count])
        return _rounded_epilogue(product)(*widened, *arguments[count:])

    arguments = [*accumulators, *inputs]
    terms = [epilogue_tangent(product, apply, arguments, moving)] if moving else []
    return [result, *saved], [_like(result, terms), *saved_tangents]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, product: Product) -> tuple[Any, Any]:
    if product.is_forked or product.has_names or product.pair_axis is not None:
        return jvp_of(functools.partial(unfused, product=product), primals, tangents)
    if product.needs_preactivations:
        return _jvp_at_preactivations(product, primals, tangents)
    if not jnp.issubdtype(product.dtype, jnp.inexact):
        (result,) = product_p.bind(*primals, product=product)
        return [result], [_like(result, [])]
    (a, b, *inputs), (da, db, *input_tangents) = primals, tangents
    pairs = moving_pairs(a, b, da, db)
    moving = {i: x for i, x in enumerate(input_tangents, 1) if not isinstance(x, ad.Zero)}
    wide_type = _accumulator_type(product, jax.typeof(a), jax.typeof(b))
    slope = _slope(product, wide_type, inputs) if pairs else None
    # The epilogue's arguments by which XLA differentiates it. The accumulator is argument 0.
    in_xla = [*moving, 0] if pairs and slope is None else [*moving]
    types = [wide_type, *map(jax.typeof, inputs)]
    if not (in_xla and reads(_trace_tangent(product, types, in_xla), len(in_xla))):
        result, accumulator = product_p.bind(*primals, product=product)[0], None
    elif pairs and slope is None:
        return _jvp_at_preactivations(product, primals, tangents)
    else:
        # A scale's gradient sums over all the pre-activations, and would sum their roundings too.
        result, accumulator = _with_preactivations(product, primals, may_round=False)

    terms = []
    if slope:
        linear = _derived(product, slope.epilogue)
        terms = [multiply(linear, *pair, *slope.inputs) for pair in pairs]
    elif pairs:
        moving[0] = _accumulator_tangent(product, pairs, wide_type.dtype)
    if moving:
        arguments = [ad.zeros_like_aval(wide_type) if accumulator is None else accumulator, *inputs]
        terms.append(tangent_of(_rounded_epilogue(product), arguments, moving))
    return [result], [_like(result, terms, has_inputs=bool(inputs))]


def _relabelled(x: jax.Array, old: Labels, new: Labels) -> jax.Array | None:
    """`x` laid out to broadcast along other axes; None if it varies along one that they lack."""
    sizes = {label: size for label, size in zip(old, x.shape, strict=True) if size != 1}
    if not sizes.keys() <= set(new):
        return None
    order = positions(tuple(label for label in new if label in sizes), tuple(sizes))
    return x.squeeze().transpose(order).reshape([sizes.get(label, 1) for label in new])


def _operand_cotangent(
    product: Product, cotangent: jax.Array, a: Any, b: Any, inputs: Sequence[jax.Array]
) -> jax.Array:
    """For whichever of `a` and `b` is undefined."""
    labels, is_for_a = product.contraction, ad.is_undefined_primal(a)
    # An undefined operand has its cotangent's type, in which reduced axes are unreduced.
    types = [x.aval.to_ct_aval() if ad.is_undefined_primal(x) else jax.typeof(x) for x in (a, b)]
    aval, wide_type = types[0 if is_for_a else 1].to_ct_aval(), _accumulator_type(product, *types)
    # An element-wise linear function is its own transpose. It can follow the product below unless
    # it varies along an axis that this sums over, or the product is left unreduced.
    slope = None if aval.sharding.spec.unreduced else _slope(product, wide_type, inputs)
    own_labels = labels.a if is_for_a else labels.b
    moved = [_relabelled(x, labels.result, own_labels) for x in slope.inputs] if slope else []
    scales = [x for x in moved if x is not None]
    if slope is None or len(scales) < len(moved):
        arguments = [ad.zeros_like_aval(wide_type), *inputs]
        of_accumulator = cotangents_of(_rounded_epilogue(product), arguments, [0], cotangent)[0]
        cotangent = of_accumulator.astype(product.tangent_dtype)
        slope, scales = _Slope(Epilogue(), []), []
    if is_for_a:
        operands, contraction = (cotangent, b), Contraction(labels.result, labels.b, labels.a)
    else:
        operands, contraction = (a, cotangent), Contraction(labels.a, labels.result, labels.b)
    # An operand that was never placed has no mesh of its own.
    mesh = jax.typeof(cotangent).sharding.mesh
    # A real operand takes the real part, which is half the work where nothing scales it.
    is_real_part = (cotangent.dtype, aval.dtype) == (jnp.complex64, jnp.float32)
    is_real_part &= slope.epilogue.is_identity and all(map(jnp.iscomplexobj, operands))
    transposed = _derived(
        product,
        slope.epilogue,
        contraction=contraction,
        dtype=cotangent.dtype if jnp.iscomplexobj(cotangent) and not is_real_part else aval.dtype,
        out_sharding=aval.sharding.update(mesh=mesh) if mesh.explicit_axes else None,
    )
    if product.is_optional and cotangent.dtype.itemsize > aval.dtype.itemsize and not is_real_part:
        transposed = replace(transposed, unfused_dtype=cotangent.dtype)  # as lax's own would be
    result = multiply(transposed, *operands, *scales)
    return (result if jnp.iscomplexobj(aval) else jnp.real(result)).astype(aval.dtype)


def _partial_eval(trace: Any, *tracers: Any, product: Product) -> Any:
    """Some results of a compound product may be known though others are not."""
    if not product.is_compound or all(x.is_known() for x in tracers):
        return trace.default_process_primitive(product_p, tracers, {"product": product})
    with set_current_trace(trace):
        return unfused(*tracers, product=product)


def _transpose(given: Sequence[Any], a: Any, b: Any, *inputs: Any, product: Product) -> list[Any]:
    if product.is_compound:
        return transpose_of(functools.partial(unfused, product=product), given, [a, b, *inputs])
    (cotangent,) = given
    cotangents: list[Any] = [None] * (2 + len(inputs))
    if isinstance(cotangent, ad.Zero):
        return cotangents
    # Derivatives never leave an input undefined, but jax.linear_transpose can.
    chosen = [i for i, x in enumerate(inputs, 1) if ad.is_undefined_primal(x)]
    known = [ad.zeros_like_aval(x.aval) if i in chosen else x for i, x in enumerate(inputs, 1)]
    is_linear = list(map(ad.is_undefined_primal, (a, b)))
    if any(is_linear):
        cotangents[is_linear.index(True)] = _operand_cotangent(product, cotangent, a, b, known)
    if chosen:
        bare = product.bare(product.dtype)
        accumulator = (
            jnp.zeros_like(cotangent, bare.dtype) if any(is_linear) else multiply(bare, a, b)
        )
        found = cotangents_of(_rounded_epilogue(product), [accumulator, *known], chosen, cotangent)
        for i, value in found.items():
            cotangents[1 + i] = value
    return cotangents


ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
partial_eval.custom_partial_eval_rules[product_p] = _partial_eval
