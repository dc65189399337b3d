"""Dequantisation in plain lax: its definition, its type and its fall-back."""

from dataclasses import dataclass

import jax
import numpy as np

from jax_nuvec.gemm.packing import Packing
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.dequantize.layout import dequantized


@dataclass(frozen=True)
class Dequantization:
    """Its operands are the codes, the scales and any zero points. Its result is [..., N, K]."""

    packing: Packing
    padding: tuple[int, int]
    """Of K and of N."""
    dtype: np.dtype
    options: Options


def reference(*stored: jax.Array, how: Dequantization) -> jax.Array:
    whole = dequantized(how.packing, *stored)
    k, n = (size - padding for size, padding in zip(whole.shape[-2:], how.padding, strict=True))
    return whole[..., :k, :n].astype(how.dtype).mT
