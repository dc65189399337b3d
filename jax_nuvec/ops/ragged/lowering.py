"""Lowers a ragged product to our custom call, or to lax where no kernel covers it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nuvec.epilogue.evaluation import Epilogue, primitives_of
from jax_nuvec.gemm.plan import Plan
from jax_nuvec.gemm.planner import Constraints, best_plan, choose_plan, tuned_plan
from jax_nuvec.gemm.problem import Groups, Output, Problem
from jax_nuvec.gemm.tiling import LARGEST_NARROW_INDEX
from jax_nuvec.jaxprs.views import View, dense_strides, see_through
from jax_nuvec.ops.base import packed
from jax_nuvec.ops.base.lowering import Call, How, Lowering, NoKernel, why_no_dtype
from jax_nuvec.ops.base.mixed import widened_call
from jax_nuvec.ops.base.precision import KERNEL_DTYPES, accuracy_of, factor_dtype, why_no_accuracy
from jax_nuvec.ops.base.records import Record, Task, is_recording
from jax_nuvec.ops.dequantize.products import ShardedCodes
from jax_nuvec.ops.dot import absorption
from jax_nuvec.ops.dot import lowering as dense
from jax_nuvec.ops.dot.decoding import Decoding
from jax_nuvec.ops.dot.records import record_of_plan
from jax_nuvec.ops.dot.reference import NO_EPILOGUE
from jax_nuvec.ops.ragged.problems import operand
from jax_nuvec.ops.ragged.reference import (
    Form,
    RaggedProduct,
    Shape,
    dimensions,
    leading_shape,
    reference,
    result_shape,
)
from jax_nuvec.ops.ragged.sharding import ShardedRaggedProduct
from jax_nuvec.ops.sharding import automatic_mesh


def plain_record(avals: Sequence[Any], product: RaggedProduct, **facts: Any) -> Record:
    a, b, sizes = (aval.shape for aval in avals)
    batch, dtypes = math.prod(leading_shape(a, b, sizes)), (avals[0].dtype.name, product.dtype.name)
    return Record(batch, *dimensions(product.form, a, b), *dtypes, **facts)


def _as_stored(shape: Shape, leading: Shape) -> Shape:
    """The kernels have one axis for all the leading ones, which an operand has or shares whole."""
    is_shared = math.prod(shape[: len(leading)]) == 1
    return shape if is_shared else leading + shape[len(leading) :]


def view_of_weights(value: Any, shape: Shape) -> View:
    """Weights that are stored transposed are read in place."""
    view = see_through(value)
    is_swapped = view.strides[-2:] == dense_strides(shape[:-3:-1])[::-1]
    if is_swapped and view.strides[:-2] == dense_strides(shape)[:-2]:
        return view
    return View(value, dense_strides(shape))


class GroupedLowering(Lowering[How]):
    """For any work on groups, whose first two operands are its factors."""

    work = "ragged product"

    def why_no_groups(self, floats: Sequence[Any]) -> str | None:
        how: Any = self.how
        reason = why_no_dtype(floats) or self.why_no_launch()
        if reason := reason or why_no_accuracy(how.precision, self._factor_dtype):
            return reason
        if max(size for x in self.ctx.avals_in for size in x.shape) > LARGEST_NARROW_INDEX:
            return f"an axis is longer than {LARGEST_NARROW_INDEX}"
        return None

    @property
    def _factor_dtype(self) -> np.dtype:
        return factor_dtype(*(x.dtype for x in self.avals[:2]))

    def problem(self, form: Form, shapes: Sequence[Shape], b_strides: Shape) -> Problem:
        """With no epilogue, from the shapes of a, b and the sizes."""
        how: Any = self.how
        (a, b, sizes), result, leading = shapes, result_shape(form, *shapes), len(shapes[2]) - 1
        dtypes = self.avals[0].dtype, self.avals[1].dtype, how.dtype
        a_dtype, b_dtype, result_dtype = (KERNEL_DTYPES[x.name] for x in dtypes)
        accuracy = accuracy_of(how.precision, self._factor_dtype)
        assert accuracy is not None
        sizes_stride = sizes[-1] if math.prod(sizes[:-1]) > 1 else 0
        return Problem(
            (sizes[-1], math.prod(result[:leading])) if leading else sizes,
            operand(a_dtype, a, dense_strides(a), leading, form is Form.TN),
            operand(b_dtype, b, b_strides, leading, form is not Form.NT),
            (Output(operand(result_dtype, result, dense_strides(result), leading, False)),),
            accuracy,
        ).with_groups(Groups("k" if form is Form.TN else "m", sizes_stride))

    def constraints(self, problem: Problem) -> Constraints:
        """The options are for the product itself, and not for a weight's gradient."""
        constraints = self.options.constraints._replace(split_k=None)
        is_gradient = problem.is_ragged_in_k
        return (
            constraints._replace(tile=None, batch_invariant=False) if is_gradient else constraints
        )

    def planned(
        self,
        problem: Problem,
        outputs: tuple[Epilogue, ...],
        notes: Sequence[str],
        run: Callable[..., Any],
        sources: Sequence[Any],
        *,
        is_tunable: bool,
    ) -> Call:
        """`run` takes the plan, and then its buffers."""
        constraints, groups = self.constraints(problem), problem.batch[0]
        decoding = None
        # With a second batch axis, XLA may have to repeat the weights.
        if len(problem.batch) == 1:
            decoding = Decoding.of(problem, sources, self.device, constraints)
        if decoding:
            problem, is_tunable = decoding.problem, False
            notes = [*notes, *packed.notes_on(decoding.weights)]
        asked = problem, self.device, constraints
        if problem.is_compound and not best_plan(*asked):
            raise NoKernel("no kernel takes all of it in this dtype and layout, on this card")
        tuned = tuned_plan(*asked) if is_tunable else None
        plan = tuned or choose_plan(*asked)
        record = record_of_plan(problem, plan)
        record = replace(
            record,
            batch=problem.matrices // groups,
            epilogue=primitives_of(*(x.formula for x in outputs)),
            notes=(f"{groups} ragged groups", *notes, *record.notes),
            tuned=bool(tuned),
            _task=Task(*asked, outputs) if is_tunable else None,
        )
        run = functools.partial(run, plan)
        return (
            decoding.call(self, record, run, sources)
            if decoding
            else self.call(record, run, sources)
        )


class RaggedLowering(GroupedLowering[RaggedProduct]):
    reference = reference

    def record(self, **facts: Any) -> Record:
        return plain_record(self.ctx.avals_in, self.how, **facts)

    def why_no_kernel(self) -> str | None:
        return self.why_no_groups([self.avals[i] for i in (0, 1, -1)])

    def as_other_work(self) -> Call | None:
        return widened_call(self)

    def for_cuda(self) -> Any:
        return absorption.placeholder(self) or super().for_cuda()

    def plan(self) -> Call:
        (a, b, sizes), given = self.operands, [aval.shape for aval in self.ctx.avals_in]
        shapes = [_as_stored(shape, leading_shape(*given)) for shape in given]
        view = View(b, dense_strides(shapes[1]))
        if self.how.form is not Form.TN and shapes[1] == given[1]:
            view = view_of_weights(b, given[1])
        problem, notes = (
            self.problem(self.how.form, shapes, view.strides),
            automatic_mesh.mesh_notes(self.ctx),
        )
        is_tunable = len(problem.batch) == 1 and not notes

        def run(plan: Plan, *buffers: jax.Array) -> jax.Array:
            stored = list(buffers)
            for i, (own, shape) in enumerate(zip(given, shapes, strict=True)):
                stored[i] = stored[i] if shape == own else jnp.broadcast_to(stored[i], shape)
            like = jax.ShapeDtypeStruct(self.avals[-1].shape, self.how.dtype)
            return dense.run_plan(plan, self.device, stored, like)

        sources = [a, view.source, sizes]
        return self.planned(problem, NO_EPILOGUE, notes, run, sources, is_tunable=is_tunable)

    def plan_on_mesh(self) -> Call:
        if not (codes := ShardedCodes.of(ShardedRaggedProduct(self), self.operands)):
            return automatic_mesh.plan(self, ShardedRaggedProduct)
        automatic_mesh.require_support(self.ctx)
        if not is_recording():
            return Call(None, lambda: automatic_mesh.lower(self, codes.sources, codes))
        record, emit = self.plan()
        assert record
        return Call(replace(record, notes=(*record.notes, *codes.notes({}, None))), emit)
