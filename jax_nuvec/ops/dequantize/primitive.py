"""The primitive that dequantises a weight. Its operands are integers, so it needs no derivative."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_nuvec.epilogue.evaluation import vary_like
from jax_nuvec.ops.base.primitive import define
from jax_nuvec.ops.dequantize.lowering import DequantizeLowering
from jax_nuvec.ops.dequantize.reference import Dequantization, result_type


def dequantize(how: Dequantization, *stored: jax.Array) -> jax.Array:
    """[..., K, N]. Products read through the transpose."""
    return dequantize_p.bind(*vary_like(stored), how=how).mT


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], *, how: Dequantization) -> Any:
    return dequantize_p.bind(*jax.vmap(lambda *x: x, tuple(axes))(*operands), how=how), 0


dequantize_p = define("nuvec_dequantize", DequantizeLowering, _batch, abstract_eval=result_type)
