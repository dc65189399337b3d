"""`experts`."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.typing import ArrayLike

from jax_nuvec.api.arguments import as_array, in_int32, require_function
from jax_nuvec.api.eager.caching import cached
from jax_nuvec.api.fp8_arguments import recipe_for
from jax_nuvec.api.quantized.calls import as_floats, takes_quantized
from jax_nuvec.api.quantized.weight import QuantizedWeight
from jax_nuvec.api.widening import trace_widely
from jax_nuvec.epilogue.evaluation import vary_like, widened
from jax_nuvec.epilogue.replay import replay, replicated
from jax_nuvec.gemm.tiling import LARGEST_NARROW_INDEX
from jax_nuvec.ops.base.precision import resolve_precision
from jax_nuvec.ops.base.settings import current_options
from jax_nuvec.ops.experts.in_fp8 import Fp8Layer
from jax_nuvec.ops.experts.layer import Layer, Operands
from jax_nuvec.ops.experts.primitive import apply_experts
from jax_nuvec.ops.sharding.tokens import by_products, by_tokens, may_be_sharded

_NAME = "experts"
_BIASES = "b_gate", "b_up", "b_down"


def _arrays(named: dict[str, Any], biases: Any) -> dict[str, jax.Array]:
    """Without the gate and the biases that the layer lacks."""
    if biases is not None and not (isinstance(biases, Sequence) and len(biases) == len(_BIASES)):
        raise TypeError(
            f"{_NAME}: biases must be (b_gate, b_up, b_down), each an array or None; got"
            f" {type(biases).__name__}"
        )
    named |= zip(_BIASES, biases or (), strict=False)
    given = {k: v for k, v in named.items() if v is not None or k not in ("w_gate", *_BIASES)}
    arrays = {name: as_array(_NAME, name, value) for name, value in given.items()}
    for name, x in arrays.items():
        kind, words = (
            (jnp.integer, "integers") if name == "indices" else (jnp.floating, "real floats")
        )
        if not jnp.issubdtype(x.dtype, kind):
            raise TypeError(f"{_NAME}: {name} must hold {words}; got {x.dtype}")
    if "b_gate" in arrays and "w_gate" not in arrays:
        raise ValueError(f"{_NAME}: without w_gate, the first of the biases must be None")
    return arrays


def _check_shapes(arrays: dict[str, jax.Array]) -> None:
    x, w_up, indices = arrays["x"], arrays["w_up"], arrays["indices"]
    if w_up.ndim != 3 or x.shape[-1:] != w_up.shape[1:2]:
        raise ValueError(
            f"{_NAME}: x and w_up must have shapes [..., D] and [E, D, H]; got {x.shape} and"
            f" {w_up.shape}"
        )
    if indices.ndim != x.ndim or indices.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"{_NAME}: x and indices must have shapes [..., D] and [..., top_k]; got {x.shape} and"
            f" {indices.shape}"
        )
    e, d, h = w_up.shape
    if jax.export.is_symbolic_dim(e):
        raise ValueError(f"{_NAME}: the number of experts cannot be symbolic; got {w_up.shape}")
    shapes = {"w_gate": (e, d, h), "w_down": (e, h, d), "weights": indices.shape}
    for name, shape in (shapes | {"b_gate": (e, h), "b_up": (e, h), "b_down": (e, d)}).items():
        if name in arrays and arrays[name].shape != shape:
            raise ValueError(
                f"{_NAME}: with w_up of shape {w_up.shape} and indices of shape {indices.shape},"
                f" {name} must have shape {shape}; got {arrays[name].shape}"
            )


def _traced_on_a_row(hidden: Callable[..., Any], arrays: Mapping[str, jax.Array]) -> ClosedJaxpr:
    """On the caller's mesh, since what it closes over cannot be read on another."""
    (x,), width = vary_like([arrays["x"]], *arrays.values()), arrays["w_up"].shape[2]
    rows, wide = [replicated(x, (width,), x.dtype)] * (1 + ("w_gate" in arrays)), widened(x.dtype)
    traced, _, like = trace_widely(hidden, [], rows, wide, wide)
    if like.shape != (width,):
        raise ValueError(
            f"{_NAME}: the activation must keep a row's shape {(width,)}; got {like.shape}"
        )
    return traced


def _quantized(named: Mapping[str, Any]) -> dict[str, QuantizedWeight]:
    return {name: w for name, w in named.items() if isinstance(w, QuantizedWeight)}


def _weights_stay(x: jax.Array, indices: jax.Array, stored: Sequence[jax.Array]) -> bool:
    """If the experts' rows are fewer bytes to move, as they are in decoding."""
    rows, weights = indices.size * x.shape[-1] * x.itemsize, sum(y.nbytes for y in stored)
    return isinstance(rows, int) and rows < weights and may_be_sharded(stored)


def _on_device(
    layer: Layer, of_tokens: Sequence[jax.Array], shared: Mapping[str, Any], notes: Sequence[str]
) -> jax.Array:
    x, indices, weights = vary_like(of_tokens, *jax.tree.leaves(shared))
    shared = {**shared, **{name: as_floats(w, x) for name, w in _quantized(shared).items()}}
    count, (experts, _, width) = math.prod(x.shape[:-1]), shared["w_up"].shape
    if isinstance(indices.size, int) and indices.size > LARGEST_NARROW_INDEX:
        raise ValueError(
            f"{_NAME}: a device may have {LARGEST_NARROW_INDEX:,} indices; got {indices.size:,}"
        )
    if 0 in (indices.size, experts):
        return jnp.zeros_like(x)
    wide, activation, constants = widened(x.dtype), layer.activation, shared["constants"]
    if not jax.sharding.get_abstract_mesh().empty:
        rows = [replicated(x, (width,), wide)] * len(activation.invars)
        traced = jax.make_jaxpr(functools.partial(replay, activation, vary_like(constants, x)))(
            *rows
        )
        activation, constants = traced.jaxpr, traced.consts
    flat = (
        y.reshape(count, y.shape[-1]) for y in (x, weights.astype(wide), in_int32(indices, experts))
    )
    given = {**dict.fromkeys(Operands._fields), **shared, "constants": list(constants)}
    given["x"], given["weights"], indices = flat
    layer = replace(layer, activation=activation, options=layer.options.noting(*notes))
    apply = layer if isinstance(layer, Fp8Layer) else functools.partial(apply_experts, layer)
    return apply(Operands(**given), indices).reshape(x.shape)


@cached()
@takes_quantized("x", "w_gate", "w_up", "w_down", dequantizes=False)
def experts(
    x: ArrayLike,
    w_gate: ArrayLike | None,
    w_up: ArrayLike,
    w_down: ArrayLike,
    indices: ArrayLike,
    weights: ArrayLike,
    *,
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
    glu: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    biases: Sequence[ArrayLike | None] | None = None,
    fp8: str | None = None,
) -> jax.Array:
    """A layer of experts, from the choices of a router.

    For each token it is the sum over `j`, with `e = indices[j]`, of
    `weights[j] * (activation(x @ w_gate[e]) * (x @ w_up[e])) @ w_down[e]`.

    Args:
      x: [..., D].
      w_gate: [E, D, H], or None for `activation(x @ w_up[e]) @ w_down[e]`.
      w_up: [E, D, H].
      w_down: [E, H, D].
      indices: integers of shape [..., top_k]. One outside 0..E-1 adds nothing.
      weights: [..., top_k]. They do not promote the result.
      activation: an element-wise function.
      glu: `glu(gate, up)` replaces `activation(gate) * up`.
      biases: those after the three products, of shapes [E, H], [E, H] and [E, D], each or None.
      fp8: a recipe of `fp8.matmul`, for every product, forward and backward.
    """
    named = {"x": x, "w_gate": w_gate, "w_up": w_up, "w_down": w_down}
    quantized = _quantized(named)
    named |= {name: as_floats(w, as_array(_NAME, "x", x)) for name, w in quantized.items()}
    arrays = _arrays(named | {"indices": indices, "weights": weights}, biases)
    _check_shapes(arrays)
    require_function(_NAME, *(("activation", activation) if glu is None else ("glu", glu)))
    if glu is not None and w_gate is None:
        raise ValueError(f"{_NAME}: glu takes a gate, and w_gate is None. Use activation.")

    def hidden(up: jax.Array, gate: jax.Array | None = None) -> jax.Array:
        if gate is None:
            value = activation(up)
        else:
            value = activation(gate) * up if glu is None else glu(gate, up)
        return as_array(_NAME, "the activation's result", value)

    factors = {name: arrays[name] for name in named if name in arrays}
    precision = resolve_precision(None, *(y.dtype for y in factors.values()))
    dtype: np.dtype = jnp.result_type(*factors.values())
    arrays |= {name: y.astype(dtype) for name, y in factors.items()}
    traced = _traced_on_a_row(hidden, arrays)
    of_tokens = [arrays.pop(name) for name in ("x", "indices", "weights")]
    how = traced.jaxpr, precision, current_options()
    layer = Layer(*how) if fp8 is None else Fp8Layer(*how, recipe_for(_NAME, fp8, factors, dtype))
    run = functools.partial(_on_device, layer)
    shared = {**arrays, **quantized, "constants": list(traced.consts)}
    stays = _weights_stay(of_tokens[0], of_tokens[1], jax.tree.leaves(quantized))
    return (by_products if stays else by_tokens)(run, of_tokens, shared)
