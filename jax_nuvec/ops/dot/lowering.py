"""From a product and its operands' strides to a plan, its record and its custom call."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh

from jax_nuvec.epilogue.evaluation import Epilogue, primitives_of
from jax_nuvec.epilogue.expression import cuda_expression
from jax_nuvec.gemm.gain import Context, why_no_gain
from jax_nuvec.gemm.plan import Plan
from jax_nuvec.gemm.planner import choose_plan, is_worth_one_kernel, tuned_plan
from jax_nuvec.gemm.problem import Accuracy, Output, Problem
from jax_nuvec.gemm.program import gemm_program
from jax_nuvec.jaxprs.views import see_through
from jax_nuvec.ops.base import packed
from jax_nuvec.ops.base.contraction import Labels, positions
from jax_nuvec.ops.base.lowering import Call, Lowering, NoKernel, NoShardedKernel, why_no_dtype
from jax_nuvec.ops.base.mixed import widened_call
from jax_nuvec.ops.base.precision import (
    DENSE_PRODUCT_DTYPES,
    JAX_DTYPES,
    accuracy_of,
    factor_dtype,
    why_no_accuracy,
)
from jax_nuvec.ops.base.records import Record, Task, is_recording, on_shards
from jax_nuvec.ops.dequantize.products import ShardedCodes
from jax_nuvec.ops.dot import pairs
from jax_nuvec.ops.dot.context import context_of, overwritten_input
from jax_nuvec.ops.dot.decoding import Decoding
from jax_nuvec.ops.dot.folding import Array, Folding, fold
from jax_nuvec.ops.dot.padding import padded, plan_for_padded
from jax_nuvec.ops.dot.records import NAMES, plain_record, record_of_plan
from jax_nuvec.ops.dot.reference import Operands, Product, reference
from jax_nuvec.ops.dot.sharding import ShardedProduct
from jax_nuvec.ops.dot.symmetry import why_both_triangles, with_symmetry
from jax_nuvec.ops.sharding import automatic_mesh, explicit_mesh
from jax_nuvec.ops.sharding.layouts import Layout
from jax_nuvec.runtime import custom_call
from jax_nuvec.runtime.device import Device

UNREDUCED = "the result is unreduced"


def run_plan(plan: Plan, device: Device, operands: Sequence[jax.Array], result: Any) -> Any:
    """`result` is a shape and dtype, or a list of them."""
    program = gemm_program(plan, device)
    return custom_call.run_program(custom_call.GEMM_TARGET, program, operands, result)


def expression_of(output: Epilogue, dtype: np.dtype) -> str:
    """For a result of this dtype."""
    wide = "c64" if dtype == np.complex64 else "f32"
    return cuda_expression(output.formula, approximate=dtype.itemsize == 2, wide=wide)


def notes_on_epilogue(product: Product) -> list[str]:
    """Raises under `strict` if XLA applies one that the caller asked to fuse."""
    if not (why := product.why_unfused):
        return []
    if product.options.strict and not is_recording():
        raise NotImplementedError(
            f"XLA would apply the epilogue, since {why}, and strict=True forbids it"
        )
    return [f"XLA applies the epilogue, since {why}"]


class _Decision(NamedTuple):
    task: Task
    plan: Plan
    folding: Folding
    is_tuned: bool
    why_both_triangles: str | None
    decoding: Decoding | None = None


def _decide(
    product: Product,
    sizes: Mapping[int, int],
    arrays: Sequence[Array],
    device: Device,
    sources: Sequence[Any] = (),
) -> _Decision:
    """`sources` are the values that the arrays are views of, if those are known."""
    contraction, options, operands = product.contraction, product.options, product.named(arrays)
    if any(weight != operands.b for weight in operands.weights):
        raise NoKernel("the gate is not laid out as b is")
    result = Array.dense(DENSE_PRODUCT_DTYPES[product.dtype.name], contraction.result, sizes)
    arrays = operands.a, operands.b, result, *operands.inputs
    folding = fold(contraction, sizes, arrays, batch_invariant=options.batch_invariant)
    accuracy = accuracy_of(
        product.precision, factor_dtype(*(JAX_DTYPES[x.dtype] for x in arrays[:2]))
    )
    assert accuracy is not None
    a, b = folding.a.matrix, folding.b.matrix
    if a.real_dtype != b.real_dtype and min(a.rows, b.rows, a.columns) == 1:
        accuracy = Accuracy.EXACT  # as XLA multiplies by a vector
    problem = Problem(
        *(folding.batch, a, b),
        tuple(
            Output(folding.result.matrix, expression_of(x, product.dtype)) for x in product.outputs
        ),
        accuracy,
        inputs=tuple(x.matrix for x in folding.inputs),
        gate=folding.b.matrix if product.has_gate else None,
        has_heavy_epilogue=product.has_heavy_epilogue,
    ).numbered()
    constraints = options.constraints
    epilogues = tuple(x.primal for x in product.outputs)
    is_in_place = sources and folding.b.copy is None and not product.has_pair
    if is_in_place and (decoding := Decoding.of(problem, sources, device, constraints)):
        task = Task(decoding.problem, device, constraints, epilogues)
        return _Decision(task, choose_plan(*task[:3]), folding, False, None, decoding)
    has_one_source = bool(sources) and sources[0] == sources[1]
    symmetric = with_symmetry(problem, product, sizes, operands, folding, has_one_source)
    why_whole = why_both_triangles(symmetric, problem, device, constraints) if symmetric else None
    problem = problem if why_whole else symmetric or problem
    if product.has_gate and not is_worth_one_kernel(problem, device, constraints):
        raise NoKernel("two kernels are expected to be faster")
    tuned = tuned_plan(problem, device, constraints)
    plan = tuned or choose_plan(problem, device, constraints)
    task = Task(problem, device, constraints, epilogues)
    return _Decision(task, plan, folding, bool(tuned), why_whole)


class ProductLowering(Lowering[Product]):
    work = "product"
    reference = reference

    def record(self, **facts: Any) -> Record:
        return plain_record(self.avals, self.how, **facts)

    def why_no_kernel(self) -> str | None:
        reason = why_no_dtype(self.avals, DENSE_PRODUCT_DTYPES) or self.why_no_launch()
        a, b, *later = (aval.dtype == jnp.complex64 for aval in self.avals)
        if any(later) and not ((a or b) and all(later)):
            reason = reason or "no kernel mixes real accumulators or inputs with complex64"
        return reason or why_no_accuracy(
            self.how.precision, factor_dtype(*(x.dtype for x in self.avals[:2]))
        )

    def as_other_work(self) -> Call | None:
        return widened_call(self, 3 if self.how.has_gate else 2)

    def in_xla(self, reason: str) -> Any:
        # JAX insists that an unreduced result come from a sharding constraint, so no marker may
        # stand for it. `explain` finds the dot.
        is_unreduced = self.avals[-1].sharding.spec.unreduced
        return self.inline(reference) if is_unreduced else super().in_xla(reason)

    def _accept(self, decision: _Decision, context: Context, pads: Iterable[int] = ()) -> Record:
        """Raises if the plan is not to run. `pads` are the buffers that XLA pads."""
        (task, plan, folding, is_tuned, why_whole, decoding), product = decision, self.how
        arrays = [*zip(NAMES, (folding.a, folding.b, folding.result), strict=True)]
        arrays += [("an input", x) for x in folding.inputs]
        context = context._replace(
            own_copies=[x.matrix for _, x in arrays if x.copy is not None],
            xla_dtype=DENSE_PRODUCT_DTYPES.get(product.tangent_dtype.name, "f32"),
        )
        if product.may_return_to_xla and (
            reason := why_no_gain(task.problem, plan, self.device, context)
        ):
            raise NoKernel(reason)
        record = record_of_plan(task.problem, plan)
        notes = [f"XLA lays out {name}" for name, array in arrays if array.copy is not None]
        notes += [*(f"XLA pads {NAMES[buffer]}" for buffer in sorted(pads)), *record.notes]
        if context.xla_copies:
            notes.append("in place in its scan's stack")
        if why_whole:
            notes.append(f"both triangles, since {why_whole}")
        notes += notes_on_epilogue(product) + packed.notes_on(decoding.weights if decoding else ())
        epilogue = primitives_of(*(x.formula for x in task.epilogues))
        return replace(record, epilogue=epilogue, notes=tuple(notes), tuned=is_tuned, _task=task)

    def plan(self) -> Call:
        product, contraction, device = self.how, self.how.contraction, self.device
        named = product.named(self.ctx.avals_in)
        given = [see_through(x, conjugates=i < 2) for i, x in enumerate(self.operands)]
        views, sizes = list(given), product.sizes(named.a.shape, named.b.shape)
        if product.pair_axis is not None:
            views[1:3] = (pairs.as_dense_half(x, product.pair_axis) for x in given[1:3])

        def for_each_operand(a: Any, b: Any, inputs: Iterable[Any]) -> tuple[Any, ...]:
            """A gate is treated as b is."""
            return Operands(a, (b,) * len(named.weights), tuple(inputs)).flat

        labels = for_each_operand(*contraction[:2], (contraction.result for _ in named.inputs))
        arrays = [
            Array(
                DENSE_PRODUCT_DTYPES[aval.dtype.name],
                dict(zip(own, view.strides, strict=True)),
                view.conjugated,
            )
            for aval, own, view in zip(named.flat, labels, views, strict=True)
        ]
        decision = _decide(product, sizes, arrays, device, [x.source for x in views])
        folding = decision.folding
        orders = [x.copy for x in for_each_operand(folding.a, folding.b, folding.inputs)]
        result_order = folding.result.copy or contraction.result
        shapes = [[sizes[label] for label in result_order]] * len(product.outputs)
        if not product.has_pair:
            sources = [None if order else x.source for x, order in zip(views, orders, strict=True)]
            plan, pitches = plan_for_padded(decision.plan, device, sources)
            if plan.may_overwrite and len(product.outputs) == 1:
                inputs = product.named(views).inputs
                place = overwritten_input(product, folding, inputs, shapes[0])
                plan = (
                    plan
                    if place is None
                    else replace(plan, overwrites=(2 + product.has_gate + place,))
                )
        else:
            plan, pitches = (
                pairs.in_place(product, decision.task, decision.plan, folding, given[1], shapes[0]),
                {},
            )
        if product.stacks_pair:
            shapes[:2] = [[*shapes[0][:-1], 2, shapes[0][-1]]]

        def laid_out(x: jax.Array, own: Labels, order: Labels | None) -> jax.Array:
            if order is None:
                return x
            transposed = lax.transpose(x, positions(order, own))
            return jnp.broadcast_to(transposed, [sizes[label] for label in order])

        def run(*buffers: jax.Array) -> list[jax.Array]:
            dense = list(map(laid_out, buffers, labels, orders))
            aligned = [padded(x, pitches[i]) if i in pitches else x for i, x in enumerate(dense)]
            likes = [jax.ShapeDtypeStruct(shape, product.dtype) for shape in shapes]
            written = run_plan(plan, device, [*aligned, *buffers[len(dense) :]], likes)
            if folding.result.copy is None:
                return written
            return [lax.transpose(x, positions(contraction.result, result_order)) for x in written]

        values = [
            view.source if order is None else operand
            for view, operand, order in zip(views, self.operands, orders, strict=True)
        ]
        record = self._accept(decision._replace(plan=plan), context_of(product, folding), pitches)
        if decision.decoding:
            return decision.decoding.call(self, record, run, values)
        return self.call(record, run, values)

    def plan_on_mesh(self) -> Call:
        if self.how.is_compound:
            raise NoKernel("a gated or multi-output product is not sharded as one kernel")
        mesh = explicit_mesh.if_explicit(self.ctx)
        return self._on_automatic_mesh() if mesh is None else self._on_explicit_mesh(mesh)

    def _record_of_shard(self, sharded: ShardedProduct, layout: Layout) -> Record:
        sizes, arrays = layout.local_sizes(layout.work), sharded.local_operands(layout)
        decision = _decide(sharded.local_product(layout), sizes, arrays, self.device)
        return self._accept(decision, Context())

    def _on_explicit_mesh(self, mesh: AbstractMesh) -> Call:
        if self.avals[-1].sharding.spec.unreduced:
            raise NoShardedKernel(UNREDUCED)
        views = [see_through(operand, on_explicit_mesh=True) for operand in self.operands]
        sharded, sources = ShardedProduct(self, views), [view.source for view in views]
        codes, spreads = ShardedCodes.of(sharded, sources), explicit_mesh.spreads_of(sharded, mesh)
        layout = sharded.layout(mesh.shape, spreads)
        # With batch_invariant the caller wants our kernel, whatever has to move.
        if layout.has_exchange and not self.options.batch_invariant:
            raise NoShardedKernel(
                "its shardings need an exchange between devices, which XLA plans better"
            )
        shards = math.prod(map(layout.parts, layout.work.values()))
        if codes:
            # Only a device's own product can tell whether it decodes, so that gives the record.
            notes = *sharded.notes(layout), *codes.notes(mesh.shape, spreads)
            sharded.how = replace(sharded.how, options=self.options.noting(*notes))
            lower = on_shards(shards)(explicit_mesh.lower)
            return Call(None, lambda: lower(self.ctx, codes.sources, codes, layout, mesh))
        record = self._record_of_shard(sharded, layout)
        record = replace(record, notes=(*sharded.notes(layout), *record.notes), _shards=shards)
        return Call(record, lambda: explicit_mesh.lower(self.ctx, sources, sharded, layout, mesh))

    def _on_automatic_mesh(self) -> Call:
        automatic_mesh.require_support(self.ctx)
        views = list(map(see_through, self.operands))
        sharded, sources = ShardedProduct(self, views), [view.source for view in views]
        notes = ["the whole shape: XLA picks the shards later, so they are not listed or tuned"]
        codes = ShardedCodes.of(sharded, sources)
        if codes and not is_recording():
            return Call(None, lambda: automatic_mesh.lower(self, codes.sources, codes))
        # Each device's product is planned again, and may still go to XLA, once its shape is known.
        record = (
            self.plan().record if codes else self._record_of_shard(sharded, sharded.undivided())
        )
        assert record
        notes += codes.notes({}, None) if codes else []
        record = replace(record, notes=(*notes, *record.notes), tuned=False, _task=None)
        return Call(record, lambda: automatic_mesh.lower(self, sources, sharded))
