"""The primitive of a fused FP8 product. A layer's own rule differentiates it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import jax
from jax.interpreters import ad, partial_eval

from jax_nuvec.epilogue.evaluation import to_front, vary_like
from jax_nuvec.ops.base.primitive import dce_rule, define, one_by_one
from jax_nuvec.ops.fp8.base import refuse_derivative
from jax_nuvec.ops.fp8.fused.lowering import FusedLowering
from jax_nuvec.ops.fp8.fused.reference import FusedScaled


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


fused_scaled_p = define("nuvec_fused_scaled_product", FusedLowering, _batch, multiple_results=True)
ad.primitive_jvps[fused_scaled_p] = refuse_derivative
partial_eval.dce_rules[fused_scaled_p] = dce_rule(_keeping)
