"""Lowers a product to our custom call, or to lax where no kernel covers it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir

from jax_nuvec.codegen.formula import cuda_expression
from jax_nuvec.codegen.gemm import gemm_program
from jax_nuvec.planning.gain import why_no_gain
from jax_nuvec.planning.plan import Plan
from jax_nuvec.planning.planner import Constraints, choose_plan, tuned_plan
from jax_nuvec.planning.problem import Problem
from jax_nuvec.primitives import records
from jax_nuvec.primitives.contraction import positions
from jax_nuvec.primitives.folding import Array, Folding, dense_strides, fold
from jax_nuvec.primitives.parameters import Product
from jax_nuvec.primitives.reference import accuracy_of, reference
from jax_nuvec.primitives.views import see_through, shape_of
from jax_nuvec.runtime import custom_call
from jax_nuvec.runtime.device import Device, device_to_plan_for

KERNEL_DTYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}


def _is_partitioned_by_xla(ctx: Any) -> bool:
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return any(sizes[axis] > 1 for axis in sizes if axis not in context.manual_axes)
    return isinstance(context, mlir.ShardingContext) and context.num_devices > 1


def _why_no_kernel(ctx: Any, product: Product, device: Device) -> str | None:
    avals = *ctx.avals_in, *ctx.avals_out
    if other := [aval.dtype for aval in avals if aval.dtype.name not in KERNEL_DTYPES]:
        return f"no kernel takes {other[0]}"
    if accuracy_of(product.precision, avals[0].dtype) is None:
        return f"no kernel multiplies {avals[0].dtype} with precision {product.precision}"
    runs_on = device.runs_on or device.architecture
    if not 80 <= device.architecture <= runs_on <= 90:
        return f"no kernel for the {device.name} runs on sm_{runs_on}"
    if any(map(jax.export.is_symbolic_dim, avals[0].shape + avals[1].shape)):
        return "the shape is symbolic"
    if _is_partitioned_by_xla(ctx):
        return "the computation is sharded over a mesh outside shard_map"
    return None


def _lower_through_lax(ctx: Any, operands: Sequence[Any], product: Product, reason: str) -> Any:
    if records.is_recording():
        (a, b), labels = ctx.avals_in[:2], product.contraction
        sizes = labels.sizes(a.shape, b.shape)
        groups = labels.batch, labels.a_only, labels.b_only, labels.summed
        batch, m, n, k = (math.prod(sizes[label] for label in group) for group in groups)
        record = records.Record(batch, m, n, k, a.dtype.name, product.dtype.name, reason=reason)
        return records.emit_marker(ctx, record, operands)
    rule = mlir.lower_fun(functools.partial(reference, product=product), multiple_results=False)
    return rule(ctx, *operands)


def _record(
    task: records.Task, plan: Plan, folding: Folding, why_unfused: str | None, *, tuned: bool
) -> records.Record:
    problem, dtype_names = task.problem, {short: name for name, short in KERNEL_DTYPES.items()}
    names = "a", "b", "the result", *["an input"] * len(problem.inputs)
    copied = (name for name, order in zip(names, folding.copies, strict=True) if order is not None)
    notes = [f"XLA lays out {name}" for name in copied]
    kernel, workspace = plan.kernel, plan.kernel.workspace
    prepared = (kernel.problem.a, workspace.a), (kernel.problem.b, workspace.b)
    verb = "splits" if workspace.lines else "repacks"
    notes += sorted(f"{verb} {names[source.buffer]}" for source, used in prepared if source != used)
    if why_unfused:
        notes.append(f"XLA applies the epilogue, since {why_unfused}")
    return records.Record(
        *(problem.matrices, problem.m, problem.n, problem.k),
        dtype_names[problem.a.dtype],
        dtype_names[problem.result.dtype],
        kernel=plan.choice.kernel,
        method=kernel.method.value,
        layout=problem.layout,
        tile=(kernel.tile.m, kernel.tile.n, kernel.tile.k),
        split_k=plan.splits,
        workspace_bytes=workspace.size,
        epilogue=task.epilogue.primitives,
        notes=tuple(notes),
        tuned=tuned,
        _task=task,
    )


def run_plan(
    plan: Plan, device: Device, operands: Sequence[jax.Array], result: jax.ShapeDtypeStruct
) -> jax.Array:
    program = gemm_program(plan, device)
    return custom_call.run_program(custom_call.GEMM_TARGET, program, operands, result)


def _lower_to_kernel(ctx: Any, operands: Sequence[Any], product: Product, device: Device) -> Any:
    contraction, (result_aval,) = product.contraction, ctx.avals_out
    sizes = contraction.sizes(ctx.avals_in[0].shape, ctx.avals_in[1].shape)
    labels = contraction.a, contraction.b, *[contraction.result] * (len(operands) - 2)
    views = list(map(see_through, operands))

    def as_array(aval: Any, axes: Sequence[int], strides: Sequence[int]) -> Array:
        return Array(KERNEL_DTYPES[aval.dtype.name], dict(zip(axes, strides, strict=True)))

    arrays = list(map(as_array, ctx.avals_in, labels, (view.strides for view in views)))
    arrays.insert(2, as_array(result_aval, contraction.result, dense_strides(result_aval.shape)))
    folding = fold(contraction, sizes, arrays, batch_invariant=product.options.batch_invariant)
    a, b, result, *inputs = folding.matrices
    accuracy = accuracy_of(product.precision, ctx.avals_in[0].dtype)
    assert accuracy is not None
    epilogue = cuda_expression(product.epilogue.formula, approximate=result.item_bytes == 2)
    problem = Problem(folding.batch, a, b, result, accuracy, epilogue, tuple(inputs))
    options = product.options
    constraints = Constraints(options.tile, options.split_k, options.batch_invariant)
    tuned = tuned_plan(problem, device, constraints)
    plan = tuned or choose_plan(problem, device, constraints)
    if product.may_return_to_xla and (reason := why_no_gain(plan, device)):
        return _lower_through_lax(ctx, operands, product, reason)
    if records.is_recording():
        task = records.Task(problem, device, constraints, product.epilogue.primal)
        record = _record(task, plan, folding, product.why_unfused, tuned=bool(tuned))
        return records.emit_marker(ctx, record, operands)
    if product.why_unfused and options.strict:
        raise NotImplementedError(
            f"XLA would apply the epilogue, since {product.why_unfused}, and strict=True forbids it"
        )

    orders = list(folding.copies)
    result_order = orders.pop(2) or contraction.result

    def call(*buffers: jax.Array) -> jax.Array:
        laid_out = [
            x
            if order is None
            else jnp.broadcast_to(
                lax.transpose(x, positions(order, own)), [sizes[i] for i in order]
            )
            for x, own, order in zip(buffers, labels, orders, strict=True)
        ]
        like = jax.ShapeDtypeStruct(tuple(sizes[label] for label in result_order), product.dtype)
        written = run_plan(plan, device, laid_out, like)
        return lax.transpose(written, positions(contraction.result, result_order))

    values = [
        view.source if order is None else operand
        for view, operand, order in zip(views, operands, orders, strict=True)
    ]
    # Plain types: on one device, or inside shard_map, shardings have nothing more to say.
    avals = [
        jax.core.ShapedArray(shape_of(value), aval.dtype)
        for value, aval in zip(values, ctx.avals_in, strict=True)
    ]
    return mlir.lower_fun(call, multiple_results=False)(ctx.replace(avals_in=avals), *values)


def lower_for_cuda(ctx: Any, *operands: Any, product: Product) -> Any:
    if any(0 in aval.shape for aval in ctx.avals_in[:2]):
        return _lower_through_lax(ctx, operands, product, "there is nothing to multiply")
    exporting = ctx.module_context.lowering_parameters.for_export
    device = device_to_plan_for(product.options.target, exporting=exporting)
    if (reason := _why_no_kernel(ctx, product, device)) is None:
        return _lower_to_kernel(ctx, operands, product, device)
    if product.options.strict and not records.is_recording():
        a, b = (aval.str_short() for aval in ctx.avals_in[:2])
        raise NotImplementedError(
            f"the product of {a} and {b} would run in XLA, since {reason},"
            " and strict=True forbids it"
        )
    return _lower_through_lax(ctx, operands, product, reason)


def lower_elsewhere(ctx: Any, *operands: Any, product: Product) -> Any:
    platforms = ctx.platforms or ctx.module_context.platforms
    return _lower_through_lax(ctx, operands, product, f"the platform is {' or '.join(platforms)}")
