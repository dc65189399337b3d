"""Dense products with act-order weights, which reorder the columns of x and not the weight."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_nuvec.api.quantized.placement import sharded_like_first
from jax_nuvec.api.quantized.weight import QuantizedWeight, public_product
from jax_nuvec.ops.base.precision import accumulator_dtype


def reorders_x(w: Any, x: jax.Array) -> bool:
    """Where K differs the gather would hide it, so the product is left to complain."""
    is_dense = isinstance(w, QuantizedWeight) and w.order is not None and w.ndim == 2
    return is_dense and x.shape[-1:] == w.shape[:1]


def in_stored_order(x: jax.Array, w: QuantizedWeight) -> jax.Array:
    """A weight that was cut along K names columns that x lacks, and they are NaN."""
    assert w.order is not None

    def take(x: jax.Array, order: jax.Array) -> jax.Array:
        return x.at[..., order[:, 0]].get(mode="fill", unique_indices=True)

    # On a CPU, XLA would fold the gather's transpose into the product, and then sum in bf16.
    return jax.lax.optimization_barrier(sharded_like_first(take, x, w.order))


def gated_in_two(x: jax.Array, arguments: Mapping[str, Any], dtype: np.dtype) -> Any:
    """`gated_linear`, whose weights each need x in their own order. It is still rounded once."""
    linear, fused_matmul = map(public_product, ("linear", "fused_matmul"))
    activation = arguments["activation"]
    shared = {name: arguments[name] for name in ("precision", "out_sharding", "fp8")}
    wide = accumulator_dtype(x.dtype, dtype)
    gate = linear(x, arguments["w_gate"], preferred_element_type=wide, **shared)

    def epilogue(up: jax.Array, gate: jax.Array) -> jax.Array:
        activated = activation(gate)
        with jax.numpy_dtype_promotion("standard"):
            return activated * up

    return fused_matmul(
        x, arguments["w_up"], epilogue, gate, preferred_element_type=dtype, **shared
    )
