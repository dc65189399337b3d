"""The primitive of a fused FP8 product. A layer's own rule differentiates it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import jax
from jax.interpreters import partial_eval

from jax_nuvec.epilogue.evaluation import Epilogue, to_front, vary_like
from jax_nuvec.gemm.problem import Rest
from jax_nuvec.ops.base.primitive import dce_rule, define, one_by_one
from jax_nuvec.ops.dot import absorption
from jax_nuvec.ops.dot.reference import NO_EPILOGUE
from jax_nuvec.ops.fp8.base import define_no_derivative
from jax_nuvec.ops.fp8.fused.lowering import FusedLowering
from jax_nuvec.ops.fp8.fused.reference import FusedScaled
from jax_nuvec.ops.fp8.scaled.primitive import scaled_product_p
from jax_nuvec.ops.fp8.scaled.reference import ScaledProduct


def multiply_fused(product: FusedScaled, *operands: jax.Array) -> list[jax.Array]:
    return fused_scaled_p.bind(*vary_like(operands), product=product)


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], *, product: FusedScaled) -> Any:
    if product.ragged:
        return one_by_one(lambda *x: multiply_fused(product, *x), operands, axes)
    results = multiply_fused(product, *map(to_front, operands, axes))
    return results, [0] * len(results)


def _keeping(product: FusedScaled, used: Sequence[bool]) -> FusedScaled | None:
    """A linear epilogue's derivative reads no saved pre-activation."""
    stored = len(used) - product.row_sums
    outputs, row_sums = tuple(compress(product.outputs, used)), sum(used[stored:])
    return replace(product, outputs=outputs, row_sums=row_sums) if any(used[:stored]) else None


def _is_bare_dense(eqn: Any) -> bool:
    product = eqn.params["product"]
    return len(eqn.invars) == 4 and product == ScaledProduct(product.dtype, product.options)


def _absorbing_dense(
    product: ScaledProduct, outputs: tuple[Epilogue, ...], operands: Sequence[Any], inputs: Any
) -> list[jax.Array]:
    a, b, a_scale, b_scale = operands
    fused = FusedScaled(product.dtype, product.options, outputs)
    return multiply_fused(fused, a, a_scale, b, b_scale, *inputs)


def _is_bare_ragged(eqn: Any) -> bool:
    product = eqn.params["product"]
    is_bare = len(eqn.invars) == 5 and product.outputs == NO_EPILOGUE
    return is_bare and product.ragged == "m" and product.rest is Rest.EPILOGUE


def _absorbing_ragged(
    product: FusedScaled, outputs: tuple[Epilogue, ...], operands: Sequence[Any], inputs: Any
) -> list[jax.Array]:
    *factors, sizes = operands
    return multiply_fused(replace(product, outputs=outputs), *factors, *inputs, sizes)


fused_scaled_p = define("nuvec_fused_scaled_product", FusedLowering, _batch, multiple_results=True)
define_no_derivative(fused_scaled_p)
partial_eval.dce_rules[fused_scaled_p] = dce_rule(_keeping)
absorption.ABSORBERS |= {
    scaled_product_p.name: absorption.Absorber(_is_bare_dense, _absorbing_dense, is_fp8=True),
    fused_scaled_p.name: absorption.Absorber(_is_bare_ragged, _absorbing_ragged, is_fp8=True),
}
