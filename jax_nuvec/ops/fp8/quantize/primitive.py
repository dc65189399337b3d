"""The primitive that quantises a stack of matrices, as stored, transposed, or both at once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_nuvec.ops.base.primitive import define
from jax_nuvec.ops.fp8.base import define_no_derivative
from jax_nuvec.ops.fp8.quantize.lowering import QuantizeLowering
from jax_nuvec.ops.fp8.quantize.reference import Quantization

Stored = tuple[jax.Array, jax.Array]
"""FP8 values and their scales."""


def quantize_copies(x: jax.Array, how: Quantization) -> dict[bool, Stored]:
    return by_copy(quantize_p.bind(x, how=how), how)


def by_copy(results: Sequence[jax.Array], how: Quantization) -> dict[bool, Stored]:
    return dict(zip(how.copies, zip(results[::2], results[1::2], strict=True), strict=True))


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], *, how: Quantization) -> Any:
    (x,), (axis,) = operands, axes
    how = replace(how, separate_axes=how.separate_axes + 1)
    results = quantize_p.bind(jnp.moveaxis(x, axis, 0), how=how)
    return results, [0] * len(results)


quantize_p = define("nuvec_quantize", QuantizeLowering, _batch, multiple_results=True)
"""Gives the values and then the scales of each copy. A shard also takes each copy's maxima."""
define_no_derivative(quantize_p)
