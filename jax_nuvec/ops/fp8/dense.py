"""A dense product in FP8, with any contraction, epilogue and gate."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_nuvec.epilogue.evaluation import Epilogue, vary_like
from jax_nuvec.epilogue.translation import Untranslatable
from jax_nuvec.ops.base.contraction import Contraction, Labels, positions
from jax_nuvec.ops.base.precision import resolve_precision
from jax_nuvec.ops.base.primitive import types_of
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.dot.lowering import notes_on_epilogue
from jax_nuvec.ops.dot.primitive import all_outputs, unfused
from jax_nuvec.ops.dot.reference import NO_EPILOGUE, Product
from jax_nuvec.ops.fp8.fused.lowering import ON_A_MESH
from jax_nuvec.ops.fp8.fused.primitive import multiply_fused
from jax_nuvec.ops.fp8.fused.reference import FusedScaled
from jax_nuvec.ops.fp8.layer import Arguments, Copies, Layer
from jax_nuvec.ops.fp8.quantize.primitive import Stored, quantize_copies
from jax_nuvec.ops.fp8.quantize.reference import Quantization
from jax_nuvec.ops.fp8.recipes import Recipe
from jax_nuvec.ops.fp8.scaled.primitive import multiply_scaled, with_rank
from jax_nuvec.ops.fp8.scaled.reference import ScaledProduct
from jax_nuvec.ops.sharding.automatic_axes import differentiably_on_whole_sums


def has_k_first(labels: Labels, contraction: Contraction) -> bool:
    """Either way round is as quick to quantise, so an operand keeps its last axis last."""
    return bool(labels) and labels[-1] not in contraction.summed


def _as_stack(
    array: jax.Array,
    labels: Labels,
    batch: Labels,
    sides: Sequence[Labels],
    sizes: Mapping[int, int],
) -> jax.Array:
    """With one axis for each side's labels, which has size 1 if the array is shared along all."""
    ordered = lax.transpose(array, positions(sum(sides, batch), labels))
    own = dict(zip(labels, array.shape, strict=True))
    leading = [own[label] for label in batch]
    whole = [
        [(own if all(own[x] == 1 for x in side) else sizes)[x] for x in side] for side in sides
    ]
    spread = jnp.broadcast_to(ordered, (*leading, *whole[0], *whole[1]))
    return spread.reshape(*leading, *map(math.prod, whole))


@dataclass(frozen=True)
class _DenseLayer(Layer):
    """x and the weights are stacks. Its results and inputs are as the epilogue takes them."""

    contraction: Contraction
    sizes: tuple[tuple[int, int], ...]
    unfused_dtype: Any
    input_count: int

    def stacked(self, x: jax.Array) -> jax.Array:
        """For a result or an input."""
        labels = self.contraction
        sides = labels.a_only, labels.b_only
        return _as_stack(x, labels.result, labels.batch, sides, dict(self.sizes))

    def unstacked(self, x: jax.Array) -> jax.Array:
        labels = self.contraction
        shape = [dict(self.sizes)[label] for label in labels.dot_order]
        return lax.transpose(x.reshape(shape), positions(labels.result, labels.dot_order))

    def quantize(self, rows: None, name: str, array: jax.Array, *copies: bool) -> Copies:
        role = self.role(name)
        made = (False, True) if role.makes_both_copies else copies
        stack = self.stacked(array) if name == "cotangent" else array
        return quantize_copies(stack, Quantization(*role[:2], self.options, made))

    def _bare(self, pair: Sequence[Stored], dtype: Any, *addend: jax.Array) -> jax.Array:
        (a, a_scale), (b, b_scale) = pair
        return multiply_scaled(ScaledProduct(dtype, self.options), a, b, a_scale, b_scale, *addend)

    def multiply(
        self, rows: None, outputs: tuple[Epilogue, ...], quantized: Arguments
    ) -> list[jax.Array]:
        x, weights, inputs = quantized
        if outputs == NO_EPILOGUE:
            return [self.unstacked(self._bare([x, weights[0]], self.result_dtype))]
        how = self.result_dtype, self.options, tuple(y.primal for y in outputs)
        product = FusedScaled(*how, len(weights) > 1, self.unfused_dtype)
        stacks = multiply_fused(product, *x, *sum(weights, ()), *map(self.stacked, inputs))
        return list(map(self.unstacked, stacks))

    def apply(self, rows: None, *arguments: jax.Array) -> list[jax.Array]:
        count = len(arguments) - self.input_count
        wide = self.unfused_dtype or jnp.float32
        given = [*(x.astype(wide) for x in arguments[:count]), *arguments[count:]]
        values = (jnp.broadcast_to(x.apply(*given), given[0].shape) for x in self.outputs)
        return [x.astype(self.result_dtype) for x in values]

    def _without_fp8(self, a: jax.Array, b: jax.Array, *have_k_first: bool) -> jax.Array:
        *batch, m, n, k = range(a.ndim + 1)
        pairs = zip((m, n), have_k_first, strict=True)
        sides = [(*batch, k, x) if is_first else (*batch, x, k) for x, is_first in pairs]
        labels = Contraction(sides[0], sides[1], (*batch, m, n))
        precision = resolve_precision(None, a.dtype)
        product = Product(labels, precision, self.result_dtype, None, self.options)
        return self.unstacked(all_outputs(product, a, b)[0])

    def by_tangent_of_x(self, rows: None, tangent: jax.Array, w: jax.Array) -> jax.Array:
        return self._without_fp8(tangent, w, self.has_k_first[0], True)

    def by_tangent_of_w(self, rows: None, x: jax.Array, tangent: jax.Array) -> jax.Array:
        return self._without_fp8(x, tangent, True, self.has_k_first[1])

    def gradient_of_x(self, rows: None, pairs: Sequence[Sequence[Stored]], dtype: Any) -> jax.Array:
        first = self._bare(pairs[0], dtype)
        return functools.reduce(lambda total, x: self._bare(x, dtype, total), pairs[1:], first)

    def gradient_of_w(self, rows: None, pair: Sequence[Stored], dtype: Any) -> jax.Array:
        return self._bare(pair, dtype)


def multiply_in_fp8(
    given: Arguments,
    contraction: Contraction,
    recipe: Recipe,
    likes: Sequence[Any],
    options: Options,
    outputs: tuple[Epilogue, ...] = NO_EPILOGUE,
    unfused_dtype: Any = None,
) -> list[jax.Array]:
    """`likes` are the results' types. `unfused_dtype` is `FusedScaled`'s."""
    x, weights, inputs = given
    # Swapping the operands gives a transposed result with no copy.
    is_transposed = contraction.a_only and contraction.result[-1] in contraction.a_only
    if is_transposed and contraction.b_only and len(weights) == 1:
        x, weights, recipe = weights[0], [x], recipe._replace(x=recipe.w, w=recipe.x)
        contraction = contraction._replace(a=contraction.b, b=contraction.a)
    sizes = contraction.sizes(x.shape, weights[0].shape)
    transposes = has_k_first(contraction.a, contraction), has_k_first(contraction.b, contraction)
    layer = _DenseLayer(
        *(recipe, transposes, (x.dtype, weights[0].dtype), likes[0].dtype, options, outputs),
        *(contraction, tuple(sizes.items()), unfused_dtype, len(inputs)),
    )

    def as_stack(array: jax.Array, is_weight: bool) -> jax.Array:
        sides = contraction.b_only if is_weight else contraction.a_only, contraction.summed
        ordered = sides[::-1] if transposes[is_weight] else sides
        return _as_stack(array, contraction[is_weight], contraction.batch, ordered, sizes)

    def multiply(*operands: jax.Array) -> list[jax.Array]:
        x, *rest = vary_like(operands)
        stacks = [as_stack(w, True) for w in rest[: len(weights)]]
        ranked = [with_rank(y, len(contraction.result)) for y in rest[len(weights) :]]
        return layer(None, Arguments(as_stack(x, False), stacks, ranked))

    return differentiably_on_whole_sums(multiply, list(likes), x, *weights, *inputs)


@dataclass(frozen=True, kw_only=True)
class Fp8Product(Product):
    """`all_outputs` runs it in FP8. No primitive holds it."""

    recipe: Recipe

    @classmethod
    def of(cls, product: Product, recipe: Recipe) -> Self:
        return cls(**_fields_of(product), recipe=recipe)


def _fields_of(product: Product) -> dict[str, Any]:
    return {field.name: getattr(product, field.name) for field in fields(Product)}


def require_plain_layout(product: Product) -> None:
    """A layer's derivative rule would also hide a name from a checkpoint's policy."""
    if product.pair_axis is not None or product.stacks_pair or product.has_names:
        raise Untranslatable("no FP8 kernel takes packed halves or a named value")


@all_outputs.register
def _all_outputs(product: Fp8Product, *operands: jax.Array) -> list[jax.Array]:
    require_plain_layout(product)
    likes = types_of(functools.partial(all_outputs, Product(**_fields_of(product))), *operands)
    options = product.options.noting(*notes_on_epilogue(product))
    if likes[0].sharding.mesh.explicit_axes and product.outputs != NO_EPILOGUE:
        # The epilogue was traced for these axes, and the layer runs on automatic ones.
        notes = [f"XLA applies the epilogue, since {ON_A_MESH}"] * bool(product.epilogue.primitives)
        return unfused(*operands, product=replace(product, options=options.noting(*notes)))
    return multiply_in_fp8(
        *(Arguments(*product.named(operands)), product.contraction, product.recipe, likes, options),
        product.outputs,
        product.tangent_dtype if product.is_optional else None,
    )
