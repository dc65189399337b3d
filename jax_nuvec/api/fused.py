"""The public products that apply an element-wise function in the same kernel."""

import functools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_nuvec.api.arguments import (
    Sharding,
    align,
    as_array,
    describe,
    prepare_matmul,
    promote,
    require_function,
)
from jax_nuvec.api.eager.caching import cached
from jax_nuvec.api.fp8_arguments import noting_precision, recipe_for
from jax_nuvec.api.groups import Request, fuse_groups
from jax_nuvec.api.quantized.calls import takes_quantized
from jax_nuvec.api.widening import Operand, as_operand, trace_widely
from jax_nuvec.epilogue.evaluation import Epilogue, vary_like
from jax_nuvec.epilogue.translation import FLOATS, Translation, Untranslatable
from jax_nuvec.ops.base.precision import accumulator_dtype
from jax_nuvec.ops.dot.primitive import multiply, shard_like_result
from jax_nuvec.ops.dot.reference import Product
from jax_nuvec.ops.fp8.dense import Fp8Product

Activation = Callable[[jax.Array], jax.Array]


def _is_constant(value: Any, constant: int) -> bool:
    return isinstance(value, numbers.Number) and value == constant


def _is_needless(keyword: str | None, number: Any) -> bool:
    """Whether `_gemm_inputs` makes no input of it."""
    return (keyword, number) in (("alpha", 1), ("beta", 1), ("beta", 0))


def _coefficient(name: str, value: ArrayLike, dtype: np.dtype) -> jax.Array:
    if isinstance(value, float) and value.is_integer() and jnp.issubdtype(dtype, jnp.integer):
        value = int(value)
    scalar = as_array("gemm", name, value)
    if scalar.ndim:
        raise ValueError(f"gemm: {name} must be a scalar; got shape {scalar.shape}")
    for kind in jnp.complexfloating, jnp.inexact, jnp.number:
        if jnp.issubdtype(scalar.dtype, kind) and not jnp.issubdtype(dtype, kind):
            raise TypeError(f"gemm: {name} is {scalar.dtype} and cannot scale a sum of {dtype}")
    return scalar.astype(dtype)


def _gemm_inputs(
    wide: np.dtype, alpha: ArrayLike, beta: ArrayLike, c: jax.Array | None = None
) -> dict[str, jax.Array]:
    """Without those that constants make needless. `wide` is the accumulator's dtype."""
    inputs = {
        name: _coefficient(name, value, wide)
        for name, value in {"alpha": alpha, "beta": beta}.items()
        if not _is_constant(value, 1)
    }
    if c is None or _is_constant(beta, 0):
        inputs.pop("beta", None)
        return inputs
    # A kernel widens narrower floats as it reads them.
    is_narrow = c.dtype in (jnp.float16, jnp.bfloat16)
    return {**inputs, "c": c if is_narrow and wide != jnp.complex64 else c.astype(wide)}


@functools.cache
def _gemm_epilogue(names: tuple[str, ...], wide: np.dtype) -> Epilogue:
    """`alpha * sum + beta * c`, without the parts that are not named."""

    def apply(acc: jax.Array, *values: jax.Array, for_derivatives: bool = True) -> jax.Array:
        given = {name: x.astype(acc.dtype) for name, x in zip(names, values, strict=True)}
        alpha, beta, c = map(given.get, ("alpha", "beta", "c"))
        if alpha is not None:
            acc = alpha * acc
        if c is not None and beta is not None and for_derivatives:
            # Hiding only what 0 cannot cancel leaves beta's derivatives right at 0.
            c = beta * jnp.where((beta != 0) | jnp.isfinite(c), c, 0)
        elif c is not None and beta is not None:
            c = lax.select(beta == 0, jnp.zeros_like(c), beta * c)
        return acc if c is None else acc + c

    if not names:
        return Epilogue()
    scalars = [jax.ShapeDtypeStruct((), wide)] * (1 + len(names))
    traced = jax.make_jaxpr(functools.partial(apply, for_derivatives=False))(*scalars)
    return Epilogue(Translation(traced).formulas[0], apply)


def _broadcast_shape(function: str, name: str, x: jax.Array, shape: Sequence[int]) -> Sequence[int]:
    try:
        return jnp.broadcast_shapes(shape, x.shape)
    except ValueError:
        complaint = f"{name} of shape {x.shape} does not broadcast with the product's {shape}"
        raise ValueError(f"{function}: {complaint}") from None


@cached(is_static=_is_needless)
def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Sharding = None,
) -> jax.Array:
    """`alpha * matmul(a, b) + beta * c` in one kernel, summed in f32 and rounded once.

    `c` broadcasts, and promotes the result as it would in `jax.numpy`. `alpha` and `beta` are
    scalars, may be traced, and do not promote. Where `beta` is 0, `c` is ignored, NaN or not.
    """
    a, b, contraction = align("gemm", a, b)
    addends = [] if c is None else [as_array("gemm", "c", c)]
    a, b, dtype, weak_type = promote(preferred_element_type, a, b, *addends)
    wide = accumulator_dtype(a.dtype, b.dtype, dtype)
    inputs = _gemm_inputs(wide, alpha, beta, *addends)
    takes_real_part = jnp.issubdtype(wide, jnp.complexfloating) and dtype.kind != "c"
    written = wide if takes_real_part else dtype
    product = describe(contraction, (a, b), precision, written, out_sharding, weak_type)
    product = replace(product, outputs=(_gemm_epilogue(tuple(inputs), wide),))
    if preferred_element_type is None and a.dtype == b.dtype and a.dtype in FLOATS:
        product = replace(product, unfused_dtype=a.dtype if dtype in FLOATS else None)

    product_shape = contraction.result_shape(a.shape, b.shape)
    shape = _broadcast_shape("gemm", "c", addends[0], product_shape) if addends else product_shape
    if shape == product_shape:
        result = multiply(product, a, b, *inputs.values())
        return result.real.astype(dtype) if takes_real_part else result
    # c is larger than the product, which is computed once and not for each copy.
    acc = multiply(describe(contraction, (a, b), precision, wide, None), a, b)
    with jax.numpy_rank_promotion("allow"):
        acc = product.epilogue.apply(acc, *inputs.values())
    result = jnp.broadcast_to(acc, shape).astype(dtype)
    return result if out_sharding is None else jax.reshard(result, out_sharding)


def _fuse(
    request: Request,
    product: Product,
    factors: Sequence[jax.Array],
    epilogue: Callable[..., Any],
    operands: Sequence[Operand],
) -> jax.Array:
    """`factors` are `a` and one or two weights, each of which gives the epilogue an accumulator.

    Without a `preferred_element_type`, the result has the one that it would have unfused.
    """
    function, dtype = request.function, request.preferred_element_type
    rank = len(product.contraction.result)
    placed = {
        i: shard_like_result(x, product.out_sharding, rank)
        for i, x in enumerate(operands)
        if not isinstance(x, int)
    }
    a, *weights = vary_like(factors, *placed.values())
    unfused_types = jax.make_jaxpr(lambda: [multiply(product, a, b) for b in weights])().out_avals
    if request.fp8 is not None:
        recipe = recipe_for(function, request.fp8, {"x": a, "w": weights[0]}, product.dtype)
        options = noting_precision(product.options, request.precision)
        product = Fp8Product.of(replace(product, options=options), recipe)
    bare = product.bare(accumulator_dtype(*(x.dtype for x in factors)))
    traced, arrays, result = trace_widely(
        lambda *arguments: as_array(function, "the epilogue's result", epilogue(*arguments)),
        [placed.get(i, x) for i, x in enumerate(operands)],
        unfused_types,
        bare.dtype,
        dtype,
    )
    if bare.dtype == jnp.float32:
        try:
            translation = Translation(traced, len(weights))
            if result.dtype not in FLOATS:
                raise Untranslatable(f"no kernel writes {result.dtype}")
            fused = replace(bare, dtype=result.dtype, outputs=(translation.epilogue,))
        except Untranslatable as reason:
            bare = replace(bare, why_unfused=str(reason))
        else:
            fused = replace(
                fused.gated() if len(weights) > 1 else fused, weak_type=result.weak_type
            )
            return multiply(fused, a, *weights, *translation.inputs(*arrays))
    elif bare.dtype == jnp.complex64 and traced.jaxpr.eqns:
        bare = replace(bare, why_unfused="only gemm has an epilogue for complex64")
    accumulators = [multiply(bare, a, b) for b in weights]
    return jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *accumulators, *arrays)[0]


@cached(is_static=lambda _, number: type(number) is int)
@takes_quantized("a", "b")
def fused_matmul(
    a: ArrayLike,
    b: ArrayLike,
    epilogue: Callable[..., jax.Array],
    *operands: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Sharding = None,
    group_sizes: ArrayLike | None = None,
    fp8: str | None = None,
) -> jax.Array:
    """`epilogue(matmul(a, b), *operands)` in one kernel, for an element-wise JAX function.

    The epilogue sees the accumulator and its operands in f32. Its result is rounded once, to the
    dtype that the unfused expression has. If no kernel can apply it, XLA does, and `explain` says
    why.

    With `group_sizes` the product is `ragged_dot`'s, and rows past the last group are zero. An
    operand of shape [G, 1, N] then has a row for each group.

    `fp8` names a recipe of `fp8.matmul`, for the product and both of its gradients.
    """
    name, dtype = "fused_matmul", preferred_element_type
    how = Request(name, precision, dtype, out_sharding, fp8)
    require_function(name, "epilogue", epilogue)
    arrays = [as_operand(name, f"operands[{i}]", x) for i, x in enumerate(operands)]
    if group_sizes is not None:
        return fuse_groups(how, {"a": a, "b": b}, group_sizes, epilogue, arrays)
    product, a, b = prepare_matmul(name, a, b, precision, dtype, out_sharding)
    return _fuse(how, product, [a, b], epilogue, arrays)


@cached()
@takes_quantized("x", "w")
def linear(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Sharding = None,
    group_sizes: ArrayLike | None = None,
    fp8: str | None = None,
) -> jax.Array:
    """`activation(matmul(x, w) + bias)`, as `fused_matmul` computes it. `w` is [K, N].

    With `group_sizes`, `w` is [G, K, N], and the bias is [N] or [G, N].
    """
    name, dtype = "linear", preferred_element_type
    how = Request(name, precision, dtype, out_sharding, fp8)
    if activation is not None:
        require_function(name, "activation", activation)
    biases = [] if bias is None else [as_array(name, "bias", bias)]

    def epilogue(acc: jax.Array, *addends: jax.Array) -> jax.Array:
        with jax.numpy_rank_promotion("allow"):
            acc = sum(addends, start=acc)
        return acc if activation is None else activation(acc)

    if group_sizes is not None:
        return fuse_groups(how, {"x": x, "w": w}, group_sizes, epilogue, biases, are_biases=True)
    product, x, w = prepare_matmul(name, x, w, precision, dtype, out_sharding, ("x", "w"))
    for given in biases:
        _broadcast_shape(name, "bias", given, product.contraction.result_shape(x.shape, w.shape))
    return _fuse(how, product, [x, w], epilogue, biases)


@cached()
@takes_quantized("x", "w_gate", "w_up")
def gated_linear(
    x: ArrayLike,
    w_gate: ArrayLike,
    w_up: ArrayLike,
    *,
    activation: Activation = jax.nn.silu,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Sharding = None,
    group_sizes: ArrayLike | None = None,
    fp8: str | None = None,
) -> jax.Array:
    """`activation(matmul(x, w_gate)) * matmul(x, w_up)`, rounded once.

    The weights are [K, N], or [G, K, N] with `group_sizes`.
    """
    name, dtype = "gated_linear", preferred_element_type
    how = Request(name, precision, dtype, out_sharding, fp8)
    require_function(name, "activation", activation)
    w_gate, w_up = as_array(name, "w_gate", w_gate), as_array(name, "w_up", w_up)
    if w_gate.shape != w_up.shape:
        shapes = f"w_gate has shape {w_gate.shape} and w_up has shape {w_up.shape}"
        raise ValueError(f"{name}: the weights must have one shape; {shapes}")
    if w_gate.dtype != w_up.dtype:
        w_gate, w_up = (w.astype(jnp.result_type(w_gate, w_up)) for w in (w_gate, w_up))

    def epilogue(up: jax.Array, gate: jax.Array) -> jax.Array:
        return activation(gate) * up

    if group_sizes is not None:
        factors = {"x": x, "w_up": w_up, "w_gate": w_gate}
        return fuse_groups(how, factors, group_sizes, epilogue, [])
    product, x, w_up = prepare_matmul(name, x, w_up, precision, dtype, out_sharding, ("x", "w_up"))
    w_gate = lax.reshape(w_gate, w_up.shape).astype(w_up.dtype)
    return _fuse(how, product, [x, w_up, w_gate], epilogue, [])
