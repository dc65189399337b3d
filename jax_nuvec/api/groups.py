"""Reads the arguments of ragged products, and fuses a user's function into one."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_nuvec.api.arguments import Sharding, as_array, as_named_sharding
from jax_nuvec.api.fp8_arguments import noting_precision, recipe_for
from jax_nuvec.api.widening import Operand, trace_widely
from jax_nuvec.epilogue.evaluation import vary_like
from jax_nuvec.epilogue.replay import replay, replicated
from jax_nuvec.epilogue.translation import FLOATS
from jax_nuvec.gemm.problem import Rest
from jax_nuvec.ops.base.precision import accumulator_dtype, resolve_precision
from jax_nuvec.ops.base.settings import current_options
from jax_nuvec.ops.fp8.ragged import Fp8Fused
from jax_nuvec.ops.ragged.fused import Fused, multiply_traced
from jax_nuvec.ops.ragged.groups import EXPANDS, Grouping, expanded
from jax_nuvec.ops.ragged.reference import Form, RaggedProduct, as_row_counts
from jax_nuvec.ops.sharding.automatic_axes import differentiably_on_whole_sums


class Request(NamedTuple):
    function: str
    precision: lax.PrecisionLike
    preferred_element_type: DTypeLike | None
    out_sharding: Sharding
    fp8: str | None = None


def prepare_groups(
    request: Request, factors: Mapping[str, ArrayLike], group_sizes: ArrayLike
) -> tuple[RaggedProduct, Any, list[jax.Array]]:
    """The product, its result's type, and the factors and then the sizes, as `lax` reads them."""
    function, named = request.function, {**factors, "group_sizes": group_sizes}
    a, b, *_, sizes = arrays = [as_array(function, name, value) for name, value in named.items()]
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"{function}: group_sizes must hold integers; got {sizes.dtype}")
    if (a.ndim, b.ndim, sizes.ndim) != (2, 3, 1) or b.shape[:2] != (*sizes.shape, a.shape[1]):
        left, right, *_ = factors
        raise TypeError(
            f"{function}: {left}, {right} and group_sizes must have shapes (m, k), (g, k, n) and"
            f" (g,); got {a.shape}, {b.shape} and {sizes.shape}"
        )
    sharding, given = as_named_sharding(request.out_sharding), request.preferred_element_type
    preferred = None if given is None else np.dtype(given)

    def in_lax(*operands: jax.Array) -> jax.Array:
        x, w, counts = vary_like(operands)
        return lax.ragged_dot(x, w, counts, None, preferred, out_sharding=sharding)

    (like,) = jax.make_jaxpr(in_lax)(a, b, sizes).out_avals
    precision = resolve_precision(request.precision, a.dtype, b.dtype)
    return RaggedProduct(Form.NN, precision, like.dtype, current_options()), like, arrays


def _fits(shape: Sequence[int], whole: Sequence[int]) -> bool:
    axes = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(own in (1, size) for own, size in axes)


def _of_each_group(
    function: str, x: jax.Array, shape: Sequence[int], *, is_bias: bool
) -> jax.Array | None:
    """As groups × columns, if that is what the operand holds. `shape` is (G, M, N)."""
    groups, rows, columns = shape
    if is_bias and not _fits(x.shape, (groups, columns)):
        raise ValueError(
            f"{function}: with group_sizes, bias must broadcast to [G, N], which is"
            f" {(groups, columns)}; got {x.shape}"
        )
    if not (is_bias or _fits(x.shape, (rows, columns)) or _fits(x.shape, (groups, 1, columns))):
        raise ValueError(
            f"{function}: with group_sizes, an operand must broadcast to the result's"
            f" {(rows, columns)}, or have a row for each group as {(groups, 1, columns)} has; got"
            f" {x.shape}"
        )
    if x.ndim < (2 if is_bias else 3):
        return None
    return jnp.broadcast_to(x.reshape(x.shape[0], x.shape[-1]), (groups, x.shape[-1]))


def fuse_groups(
    request: Request,
    factors: Mapping[str, ArrayLike],
    group_sizes: ArrayLike,
    epilogue: Callable[..., Any],
    operands: Sequence[Operand],
    *,
    are_biases: bool = False,
) -> jax.Array:
    """`factors` are the rows and one or two weights. The rows past the last group are zero."""
    product, like, (*arrays, sizes) = prepare_groups(request, factors, group_sizes)
    function, shape = request.function, (sizes.shape[0], *like.shape)
    wide = accumulator_dtype(*(x.dtype for x in arrays), like.dtype)
    given = [x for x in operands if not isinstance(x, int)]
    found = (_of_each_group(function, x, shape, is_bias=are_biases) for x in given)
    of_groups = {i: x for i, x in enumerate(found) if x is not None}
    shapes = [(shape[1], x.shape[-1]) if i in of_groups else x.shape for i, x in enumerate(given)]
    # It is traced on the caller's mesh, since what it closes over cannot be read on another.
    (placed,) = vary_like(arrays[:1], *arrays, sizes, *given)
    rest = (
        replicated(placed, own, x.dtype, jax.typeof(x).weak_type)
        for x, own in zip(given, shapes, strict=True)
    )
    traced, types, result = trace_widely(
        lambda *x: as_array(function, "the epilogue's result", epilogue(*x)),
        [x if isinstance(x, int) else next(rest) for x in operands],
        [replicated(placed, like.shape, like.dtype)] * len(arrays[1:]),
        wide,
        request.preferred_element_type,
    )
    if result.shape[:1] != shape[1:2]:
        raise ValueError(
            f"{function}: with group_sizes, the epilogue must keep the {shape[1]} rows; got"
            f" shape {result.shape}"
        )
    given = [of_groups.get(i, x) for i, x in enumerate(given)]
    given = [
        x if x.dtype == y.dtype else x.astype(y.dtype) for x, y in zip(given, types, strict=True)
    ]
    kind: Any = Fused.like
    if request.fp8 is not None:
        recipe = recipe_for(function, request.fp8, factors, like.dtype)
        kind = functools.partial(Fp8Fused.like, recipe=recipe)
        product = replace(product, options=noting_precision(product.options, request.precision))
    fused = kind(replace(product, dtype=result.dtype), rest=Rest.ZERO, unfused_dtype=like.dtype)

    def run(sizes: jax.Array, *values: jax.Array) -> jax.Array:
        sizes, *values = vary_like([as_row_counts(sizes, shape[1]), *values])  # type: ignore[assignment]
        factors, consts = values[: len(arrays)], values[len(arrays) + len(given) :]
        inputs = list(values[len(arrays) : len(arrays) + len(given)])
        per_group = {i: inputs[i] for i in of_groups if inputs[i].dtype in FLOATS}
        for i in of_groups:
            inputs[i] = expanded(inputs[i], sizes, shape[1], product.options.noting(EXPANDS))
        here = traced
        if not jax.sharding.get_abstract_mesh().empty:
            accumulators = [replicated(sizes, like.shape, wide)] * len(factors[1:])
            here = jax.make_jaxpr(functools.partial(replay, traced.jaxpr, consts))(
                *accumulators, *inputs
            )
        # No kernel reads the other operands by group, and no product may show their expansion.
        notes = [EXPANDS] if len(per_group) < len(of_groups) else []
        noted = replace(fused, options=fused.options.noting(*notes))
        return multiply_traced(noted, here, factors, inputs, per_group, Grouping(sizes))[0]

    return differentiably_on_whole_sums(run, like, sizes, *arrays, *given, *traced.consts)
