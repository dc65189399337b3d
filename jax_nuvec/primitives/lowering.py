"""Lowers a product to our custom call, or to lax where no kernel covers it."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

from jax_nuvec.codegen.formula import cuda_expression
from jax_nuvec.codegen.gemm import gemm_program
from jax_nuvec.planning.gain import why_no_gain
from jax_nuvec.planning.plan import Plan
from jax_nuvec.planning.planner import Constraints, choose_plan, tuned_plan
from jax_nuvec.planning.problem import Problem
from jax_nuvec.primitives import automatic_mesh, explicit_mesh, records
from jax_nuvec.primitives.contraction import positions
from jax_nuvec.primitives.folding import Array, Folding, dense_strides, fold
from jax_nuvec.primitives.layouts import Layout
from jax_nuvec.primitives.parameters import Product
from jax_nuvec.primitives.records import Record
from jax_nuvec.primitives.reference import accuracy_of, reference
from jax_nuvec.primitives.shards import ShardedProduct
from jax_nuvec.primitives.views import see_through, shape_of
from jax_nuvec.runtime import custom_call
from jax_nuvec.runtime.device import Device, device_to_plan_for

KERNEL_DTYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
UNREDUCED = "the result is unreduced"


class _Decision(NamedTuple):
    task: records.Task
    plan: Plan
    folding: Folding
    is_tuned: bool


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
    return None


def _lower_through_lax(ctx: Any, operands: Sequence[Any], product: Product, reason: str) -> Any:
    if records.is_recording():
        (a, b), labels = ctx.avals_in[:2], product.contraction
        sizes = labels.sizes(a.shape, b.shape)
        groups = labels.batch, labels.a_only, labels.b_only, labels.summed
        batch, m, n, k = (math.prod(sizes[label] for label in group) for group in groups)
        record = Record(batch, m, n, k, a.dtype.name, product.dtype.name, reason=reason)
        marked = records.emit_marker(ctx, record, operands)
        # JAX insists that an unreduced result come from a sharding constraint.
        if not ctx.avals_out[0].sharding.spec.unreduced:
            return marked
    rule = mlir.lower_fun(functools.partial(reference, product=product), multiple_results=False)
    return rule(ctx, *operands)


def _record(decision: _Decision, why_unfused: str | None) -> Record:
    task, plan, folding, is_tuned = decision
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
    return Record(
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
        tuned=is_tuned,
        _task=task,
    )


def run_plan(
    plan: Plan, device: Device, operands: Sequence[jax.Array], result: jax.ShapeDtypeStruct
) -> jax.Array:
    program = gemm_program(plan, device)
    return custom_call.run_program(custom_call.GEMM_TARGET, program, operands, result)


def _decide(
    product: Product,
    sizes: Mapping[int, int],
    operands: Iterable[tuple[np.dtype, Mapping[int, int]]],
    device: Device,
) -> _Decision:
    """Each operand is a dtype and its strides by label."""
    contraction, options = product.contraction, product.options
    dtypes, strides = map(list, zip(*operands, strict=True))
    arrays = [Array(KERNEL_DTYPES[dtype.name], x) for dtype, x in zip(dtypes, strides, strict=True)]
    dense = dense_strides([sizes[label] for label in contraction.result])
    result_strides = dict(zip(contraction.result, dense, strict=True))
    arrays.insert(2, Array(KERNEL_DTYPES[product.dtype.name], result_strides))
    folding = fold(contraction, sizes, arrays, batch_invariant=options.batch_invariant)
    a, b, result, *inputs = folding.matrices
    accuracy = accuracy_of(product.precision, dtypes[0])
    assert accuracy is not None
    epilogue = cuda_expression(product.epilogue.formula, approximate=result.item_bytes == 2)
    problem = Problem(folding.batch, a, b, result, accuracy, epilogue, tuple(inputs))
    constraints = Constraints(options.tile, options.split_k, options.batch_invariant)
    tuned = tuned_plan(problem, device, constraints)
    plan = tuned or choose_plan(problem, device, constraints)
    task = records.Task(problem, device, constraints, product.epilogue.primal)
    return _Decision(task, plan, folding, bool(tuned))


def _lower_as_decided(
    ctx: Any,
    operands: Sequence[Any],
    product: Product,
    decision: _Decision,
    emit: Callable[[], Any],
    describe: Callable[[Record], Record] = lambda record: record,
) -> Any:
    if product.may_return_to_xla and (reason := why_no_gain(decision.plan, decision.task.device)):
        return _lower_through_lax(ctx, operands, product, reason)
    if records.is_recording():
        return records.emit_marker(ctx, describe(_record(decision, product.why_unfused)), operands)
    if product.why_unfused and product.options.strict:
        raise NotImplementedError(
            f"XLA would apply the epilogue, since {product.why_unfused}, and strict=True forbids it"
        )
    return emit()


def _lower_to_kernel(ctx: Any, operands: Sequence[Any], product: Product, device: Device) -> Any:
    contraction = product.contraction
    sizes = contraction.sizes(ctx.avals_in[0].shape, ctx.avals_in[1].shape)
    labels = contraction.of_operands(len(operands))
    views = list(map(see_through, operands))
    strided = [
        (aval.dtype, dict(zip(own, view.strides, strict=True)))
        for aval, own, view in zip(ctx.avals_in, labels, views, strict=True)
    ]
    _, plan, folding, _ = decision = _decide(product, sizes, strided, device)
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
    rule = mlir.lower_fun(call, multiple_results=False)
    emit = functools.partial(rule, ctx.replace(avals_in=avals), *values)
    return _lower_as_decided(ctx, operands, product, decision, emit)


def _refuse_fall_back(avals: Sequence[Any], product: Product, reason: str, option: str) -> None:
    if getattr(product.options, option) and not records.is_recording():
        a, b = (aval.str_short() for aval in avals[:2])
        raise NotImplementedError(
            f"the product of {a} and {b} would run in XLA, since {reason},"
            f" and {option}=True forbids it"
        )


def refuse_unpartitioned(avals: Sequence[Any], product: Product, reason: str) -> None:
    """On one device the product would be batch-invariant, and XLA's is not."""
    for option in "strict", "batch_invariant":
        _refuse_fall_back(avals, product, reason, option)


def _leave_unpartitioned(ctx: Any, operands: Sequence[Any], product: Product, reason: str) -> Any:
    refuse_unpartitioned(ctx.avals_in, product, reason)
    return _lower_through_lax(ctx, operands, product, reason)


def _decide_for_shards(sharded: ShardedProduct, layout: Layout, device: Device) -> _Decision:
    sizes = layout.local_sizes(layout.work)
    return _decide(sharded.local_product(layout), sizes, sharded.local_operands(layout), device)


def _lower_on_explicit_mesh(
    ctx: Any, operands: Sequence[Any], product: Product, device: Device, mesh: AbstractMesh
) -> Any:
    if ctx.avals_out[0].sharding.spec.unreduced:
        return _leave_unpartitioned(ctx, operands, product, UNREDUCED)
    views = [see_through(operand, on_explicit_mesh=True) for operand in operands]
    sharded = ShardedProduct.of(ctx, views, product)
    layout = explicit_mesh.layout_of(ctx, sharded, mesh)
    # With batch_invariant the caller wants our kernel, whatever has to move.
    if layout.has_exchange and not product.options.batch_invariant:
        reason = "its shardings need an exchange between devices, which XLA plans better"
        return _leave_unpartitioned(ctx, operands, product, reason)

    def emit() -> Any:
        return explicit_mesh.lower(ctx, [view.source for view in views], sharded, layout, mesh)

    def describe(record: Record) -> Record:
        return replace(record, notes=(*sharded.notes(layout), *record.notes))

    decision = _decide_for_shards(sharded, layout, device)
    return _lower_as_decided(ctx, operands, product, decision, emit, describe)


def _lower_on_automatic_mesh(
    ctx: Any, operands: Sequence[Any], product: Product, device: Device
) -> Any:
    if reason := automatic_mesh.why_not(ctx):
        return _leave_unpartitioned(ctx, operands, product, reason)
    views = list(map(see_through, operands))
    sharded = ShardedProduct.of(ctx, views, product)

    def emit() -> Any:
        if not automatic_mesh.has_devices(ctx):
            return _leave_unpartitioned(ctx, operands, product, "the mesh's devices are absent")
        return automatic_mesh.lower(ctx, [view.source for view in views], sharded, device)

    def describe(record: Record) -> Record:
        note = "the whole shape: XLA picks the shards later, so they are not listed or tuned"
        return replace(record, notes=(note, *record.notes), tuned=False, _task=None)

    # Each device's product is planned again, and may still be given back, once XLA has its shape.
    decision = _decide_for_shards(sharded, sharded.undivided, device)
    return _lower_as_decided(ctx, operands, product, decision, emit, describe)


def _lower_on_mesh(ctx: Any, operands: Sequence[Any], product: Product, device: Device) -> Any:
    """XLA would gather a bare custom call's operands whole."""
    meshes = [aval.sharding.mesh for aval in (*ctx.avals_out, *ctx.avals_in)]
    mesh = next((x for x in meshes if not x.empty), jax.sharding.get_abstract_mesh())
    kinds = {kind for kind, size in zip(mesh.axis_types, mesh.axis_sizes, strict=True) if size > 1}
    if kinds - {AxisType.Manual} == {AxisType.Explicit}:
        return _lower_on_explicit_mesh(ctx, operands, product, device, mesh)
    is_in_shard_map = isinstance(ctx.module_context.axis_context, mlir.SPMDAxisContext)
    if not (mesh.explicit_axes or is_in_shard_map):
        return _lower_on_automatic_mesh(ctx, operands, product, device)
    reason = "it is sharded over a mesh in which only some axes are automatic"
    return _leave_unpartitioned(ctx, operands, product, reason)


def lower_for_cuda(ctx: Any, *operands: Any, product: Product) -> Any:
    if any(0 in aval.shape for aval in ctx.avals_in[:2]):
        return _lower_through_lax(ctx, operands, product, "there is nothing to multiply")
    exporting = ctx.module_context.lowering_parameters.for_export
    device = device_to_plan_for(product.options.target, exporting=exporting)
    if reason := _why_no_kernel(ctx, product, device):
        _refuse_fall_back(ctx.avals_in, product, reason, "strict")
        return _lower_through_lax(ctx, operands, product, reason)
    lower = _lower_on_mesh if _is_partitioned_by_xla(ctx) else _lower_to_kernel
    return lower(ctx, operands, product, device)


def lower_elsewhere(ctx: Any, *operands: Any, product: Product) -> Any:
    platforms = ctx.platforms or ctx.module_context.platforms
    return _lower_through_lax(ctx, operands, product, f"the platform is {' or '.join(platforms)}")
