"""Lets a public product take a `QuantizedWeight` for each of its weights.

The function sees the dequantised array, and its lowering finds the codes behind that.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_nuvec.api.arguments import as_array
from jax_nuvec.api.quantized.act_order import gated_in_two, in_stored_order, reorders_x
from jax_nuvec.api.quantized.weight import QuantizedWeight
from jax_nuvec.ops.fp8 import stored as stored_fp8

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PRODUCTS = "product", "ragged_product"


def _saves_products(primitive: Any, *_: Any, **__: Any) -> bool:
    """So a backward pass dequantises again, and keeps no copy of a weight."""
    return primitive.name.startswith("nuvec_") and primitive.name.endswith(_PRODUCTS)


def _unwrapped(value: Any) -> Any:
    """The weight that an NNX variable holds."""
    is_wrapper = not isinstance(value, jax.Array) and hasattr(value, "__jax_array__")
    held = value.__jax_array__() if is_wrapper else value
    return held if isinstance(held, QuantizedWeight) else value


def _dtype_beside(w: QuantizedWeight, x: jax.Array) -> np.dtype:
    return x.dtype if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1 else w.dtype


def as_floats(w: QuantizedWeight, x: jax.Array) -> jax.Array:
    """For a product with `x`."""
    floats, format = w.dequantize(_dtype_beside(w, x)), w.format
    if format.packing == stored_fp8.PACKING:
        # A shard whose N is not whole blocks may start inside one, so it keeps each column's scale.
        columns = format.columns_per_scale
        columns = 1 if columns and w.shape[-1] % columns else columns
        codes, scales = w.stored
        how = format.padding, format.spans_k, columns
        stored_fp8.remember(floats, stored_fp8.StoredWeight(codes, scales, *how))
    return floats


def takes_quantized(
    rows: str, *weights: str, dequantizes: bool = True
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """The names are those of the function's arguments. Without `dequantizes`, it does so itself."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if not any(
                isinstance(_unwrapped(x), QuantizedWeight) for x in (*args, *kwargs.values())
            ):
                return function(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = bound.arguments | {y: _unwrapped(bound.arguments[y]) for y in weights}
            x = as_array(function.__name__, rows, given[rows])
            quantized = {y: given[y] for y in weights if isinstance(given[y], QuantizedWeight)}

            @stored_fp8.remembering()
            def run(x: jax.Array, quantized: dict[str, QuantizedWeight]) -> Result:
                own = signature.bind(*args, **kwargs)
                own.arguments[rows] = x
                for name, w in quantized.items():
                    if len(weights) == 1 and reorders_x(w, x):
                        stored = w._as_stored(_dtype_beside(w, x))
                        own.arguments |= {rows: in_stored_order(x, w), name: stored}
                    else:
                        own.arguments[name] = as_floats(w, x) if dequantizes else w
                return function(*own.args, **own.kwargs)

            if len(weights) == 2 and any(reorders_x(w, x) for w in quantized.values()):
                # Tracing the call as it is checks its arguments.
                dtype = jax.eval_shape(run, x, quantized).dtype
                return gated_in_two(x, given, dtype)
            return jax.checkpoint(run, policy=_saves_products)(x, quantized)

        return call

    return decorate
