"""The primitive behind `elementwise`. Its operands have one rank, and broadcast to its results."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir

from jax_nuvec.codegen.elementwise import elementwise_program
from jax_nuvec.codegen.formula import Formula
from jax_nuvec.planning.elementwise import ElementwisePlan, Strided, plan_elementwise
from jax_nuvec.primitives import platforms, records
from jax_nuvec.primitives.epilogue import (
    evaluate,
    mapped,
    of_chosen,
    primitives_of,
    tangent_of,
    to_front,
)
from jax_nuvec.primitives.parameters import Options
from jax_nuvec.primitives.platforms import KERNEL_DTYPES
from jax_nuvec.primitives.views import plain_types, see_through
from jax_nuvec.runtime import custom_call
from jax_nuvec.runtime.device import Device


class Function(NamedTuple):
    formulas: tuple[Formula, ...]
    types: tuple[tuple[np.dtype, bool], ...]
    """Each result's dtype, and whether that is weak."""
    options: Options
    definition: Callable[..., list[jax.Array]] | None = None
    """As an epilogue's."""

    def apply(self, *inputs: jax.Array) -> list[jax.Array]:
        if self.definition:
            return self.definition(*inputs)
        pairs = zip(self.formulas, self.types, strict=True)
        return [evaluate(x, jnp.float32(0), *inputs).astype(dtype) for x, (dtype, _) in pairs]

    def __str__(self) -> str:
        return " ".join(primitives_of(*self.formulas))


def record_of(operand: Any, result: Any, **facts: Any) -> records.Record:
    *leading, last = result.shape or (1,)
    dtypes = operand.dtype.name, result.dtype.name
    return records.Record(1, math.prod(leading), last, None, *dtypes, **facts)


def _abstract_eval(*operands: Any, function: Function) -> list[Any]:
    avals = jax.make_jaxpr(function.apply)(*operands).out_avals
    return [x.update(weak_type=weak) for x, (_, weak) in zip(avals, function.types, strict=True)]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, function: Function) -> Any:
    """XLA computes the tangents, and so can fuse them with the rest of a backward pass."""
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    results = elementwise_p.bind(*primals, function=function)
    return results, tangent_of(function.apply, primals, moving)


def _transpose(cotangents: Sequence[Any], *operands: Any, function: Function) -> list[Any]:
    chosen = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    zeros = (ad.zeros_like_aval(operands[i].aval) for i in chosen)
    _, pull_back = jax.vjp(of_chosen(function.apply, operands, chosen), *zeros)
    found = dict(zip(chosen, pull_back(list(map(ad.instantiate_zeros, cotangents))), strict=True))
    return [found.get(i) for i in range(len(operands))]


def _batch(
    _: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], *, function: Function
) -> tuple[list[jax.Array], list[int | None]]:
    are_mapped = [axis is not None for axis in axes]
    if any(are_mapped):
        operands = list(map(to_front, operands, axes))
        definition = function.definition and mapped(function.definition, are_mapped)
        function = function._replace(definition=definition)
    results = elementwise_p.bind(*operands, function=function)
    return results, [0 if any(are_mapped) else None] * len(results)


def _emit_record(ctx: Any, operands: Sequence[Any], **facts: Any) -> Any:
    return records.emit_marker(ctx, record_of(ctx.avals_in[0], ctx.avals_out[0], **facts), operands)


def _lower_through_lax(ctx: Any, operands: Sequence[Any], function: Function, reason: str) -> Any:
    if records.is_recording():
        return _emit_record(ctx, operands, reason=reason)
    return mlir.lower_fun(function.apply)(ctx, *operands)


def run_plan(
    plan: ElementwisePlan,
    formulas: Sequence[Formula],
    device: Device,
    operands: Sequence[jax.Array],
    results: list[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    program = elementwise_program(plan, formulas, device)
    return custom_call.run_program(custom_call.ELEMENTWISE_TARGET, program, operands, results)


def _lower_for_cuda(ctx: Any, *operands: Any, function: Function) -> Any:
    shape, options = ctx.avals_out[0].shape, function.options
    if 0 in shape:
        return _lower_through_lax(ctx, operands, function, "there is nothing to compute")
    device = platforms.device_for(ctx, options)
    reason = platforms.why_no_kernel(ctx, device)
    if not reason and platforms.is_partitioned_by_xla(ctx):
        reason = "it is sharded over a mesh outside shard_map"
    if reason:
        platforms.refuse_fall_back("element-wise function", ctx.avals_in, options, reason)
        return _lower_through_lax(ctx, operands, function, reason)
    if records.is_recording():
        names = primitives_of(*function.formulas)
        return _emit_record(ctx, operands, kernel="elementwise", epilogue=names)

    views = list(map(see_through, operands))
    pairs = zip(ctx.avals_in, views, strict=True)
    inputs = [Strided(KERNEL_DTYPES[aval.dtype.name], view.strides) for aval, view in pairs]
    likes = [jax.ShapeDtypeStruct(shape, dtype) for dtype, _ in function.types]
    plan = plan_elementwise(shape, inputs, [KERNEL_DTYPES[x.dtype.name] for x in likes], device)
    rule = mlir.lower_fun(lambda *arrays: run_plan(plan, function.formulas, device, arrays, likes))
    sources = [view.source for view in views]
    return rule(plain_types(ctx, sources), *sources)


def _lower_elsewhere(ctx: Any, *operands: Any, function: Function) -> Any:
    return _lower_through_lax(ctx, operands, function, platforms.why_not_cuda(ctx))


elementwise_p = platforms.define(
    "nuvec_elementwise",
    _abstract_eval,
    _lower_for_cuda,
    _lower_elsewhere,
    multiple_results=True,
    for_eager_calls=lambda function: {"function": function._replace(definition=None)},
)
ad.primitive_jvps[elementwise_p] = _jvp
ad.primitive_transposes[elementwise_p] = _transpose
batching.fancy_primitive_batchers[elementwise_p] = _batch
