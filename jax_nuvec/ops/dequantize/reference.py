"""Dequantisation in plain lax: its definition, its type and its fall-back."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jax_nuvec.gemm.packing import BLOCK_DEPTH, Packing
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.dequantize.layout import dequantized
from jax_nuvec.ops.sharding.automatic_axes import on_whole_sums


@dataclass(frozen=True)
class Dequantization:
    """Its operands are the codes, the scales and any zero points. Its result is [..., N, K]."""

    packing: Packing
    padding: tuple[int, int]
    """Of K and of N."""
    dtype: np.dtype
    options: Options


def result_type(codes: Any, scales: Any, *_: Any, how: Dequantization) -> Any:
    """It is sharded as the codes are, along the axes that are still divisible without padding."""
    sharding, (of_k, of_n) = codes.sharding, how.padding
    shape = *codes.shape[:-2], scales.shape[-1] - of_n, codes.shape[-2] * BLOCK_DEPTH - of_k
    *leading, k, n = sharding.spec.partitions

    def if_even(axes: Any, size: int) -> Any:
        parts = math.prod(sharding.mesh.shape[x] for x in jax.tree.leaves(axes))
        return None if axes is None or size % parts else axes

    spec = jax.P(*map(if_even, (*leading, n, k), shape))
    return codes.update(shape=shape, dtype=how.dtype, sharding=sharding.update(spec=spec))


def reference(*stored: jax.Array, how: Dequantization) -> jax.Array:
    like = result_type(*map(jax.typeof, stored), how=how)

    def values(*stored: jax.Array) -> jax.Array:
        n, k = like.shape[-2:]
        return dequantized(how.packing, *stored)[..., :k, :n].astype(how.dtype).mT

    return on_whole_sums(values, like, *stored)
