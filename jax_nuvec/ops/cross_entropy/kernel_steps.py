"""A chunk's work in our kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_nuvec.gemm.planner import choose_plan
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.ops.base.lowering import Lowering
from jax_nuvec.ops.base.precision import JAX_DTYPES, KERNEL_DTYPES
from jax_nuvec.ops.base.records import Record, is_recording
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.cross_entropy import rescale
from jax_nuvec.ops.cross_entropy.chunks import Rescaling, Spans, Steps
from jax_nuvec.ops.cross_entropy.problems import Head
from jax_nuvec.ops.dot import lowering as dot_lowering
from jax_nuvec.ops.dot.padding import padded
from jax_nuvec.ops.dot.records import record_of_plan
from jax_nuvec.ops.row_sum.primitive import sum_rows
from jax_nuvec.runtime.device import Device

_EPILOGUE = "reduce_max", "exp", "reduce_sum"


class _Planned(NamedTuple):
    """A call as an equation, so that `explain` finds it in a loop or a shard."""

    run: Callable[..., Any]
    likes: tuple[jax.ShapeDtypeStruct, ...]
    record: Record | None
    options: Options


class _Lowering(Lowering[_Planned]):
    def for_cuda(self) -> Any:
        record = self.how.record
        call = self.call(record, self.how.run, self.operands)
        return self.marker(record) if record and is_recording() else call.emit()


def _lower(ctx: Any, *operands: Any, call: _Planned) -> Any:
    return _Lowering(ctx, *operands, call=call).for_platforms(_planned_p)


def _types(*_: Any, call: _Planned) -> list[Any]:
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in call.likes]


# It is made as the loss is lowered, so no transformation meets it.
_planned_p = Primitive("nuvec_planned_call")
_planned_p.multiple_results = True
_planned_p.def_abstract_eval(_types)
mlir.register_lowering(_planned_p, _lower, cacheable=False)


@dataclass(frozen=True, kw_only=True)
class KernelSteps(Steps):
    head: Head
    device: Device
    notes: Sequence[str] = ()
    shards: int = 1
    note_on_exponentials = "keeps their exponentials, which a pass rescales"

    def _multiply(
        self,
        problem: Problem,
        operands: Sequence[jax.Array],
        shapes: Sequence[tuple[int, int]],
        *notes: str,
        accumulates: bool = False,
        **facts: Any,
    ) -> list[jax.Array]:
        """If it `accumulates`, the result may overwrite the last operand."""
        options = self.loss.options
        if not problem.reductions:
            options = replace(options, tile=None, split_k=None)
        plan = choose_plan(problem, self.device, options.constraints)
        if accumulates and plan.may_overwrite:
            plan = replace(plan, overwrites=(len(operands) - 1,))
        results = zip(shapes, problem.sinks, strict=True)
        likes = [jax.ShapeDtypeStruct(shape, JAX_DTYPES[x.matrix.dtype]) for shape, x in results]
        record = record_of_plan(problem, plan)
        record = replace(record, notes=(*self.notes, *notes, *record.notes), **facts)

        def run(*buffers: jax.Array) -> Any:
            return dot_lowering.run_plan(plan, self.device, buffers, likes)

        record = replace(record, repeats=self.repeats, _shards=self.shards)
        return _planned_p.bind(*operands, call=_Planned(run, tuple(likes), record, options))

    def prepared(self, w: jax.Array) -> jax.Array:
        return padded(w, self.head.pitch) if self.head.pads_w else w

    def sum_over_spans(self, x: jax.Array) -> jax.Array:
        options = self.loss.options
        return sum_rows(x.T, options) if options.batch_invariant else x.sum(0)

    def exponentials(
        self, x: jax.Array, w: jax.Array, labels: jax.Array, softcap: jax.Array
    ) -> tuple[Any, Spans]:
        head, has_softcap, is_stored = (
            self.head,
            self.loss.has_softcap,
            any(self.loss.has_gradients),
        )
        problem = head.logits(len(x), has_softcap=has_softcap, is_stored=is_stored)
        inputs = [lax.bitcast_convert_type(labels, np.float32)]
        inputs += [softcap, 1 / softcap] if has_softcap else []
        shapes = [(len(x), head.pitch)] if is_stored else []
        notes = ["the loss's logits", *["XLA pads w"] * head.pads_w]
        notes += [self.note_on_exponentials] if is_stored else []
        *stored, maxima, others, picked = self._multiply(
            problem,
            [x, w, *inputs],
            shapes + [(head.spans, len(x))] * len(Spans._fields),
            *notes,
            epilogue=("tanh",) * has_softcap + _EPILOGUE,
            result_dtype=x.dtype.name if is_stored else "float32",
        )
        return stored[0] if stored else None, Spans(maxima, others, picked)

    def in_place(self, run: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
        """A pass that overwrites its first operand."""
        like = jax.ShapeDtypeStruct(operands[0].shape, operands[0].dtype)
        return _planned_p.bind(*operands, call=_Planned(run, (like,), None, self.loss.options))[0]

    def rescale(
        self, exponentials: jax.Array, maxima: jax.Array, how: Rescaling, skips: jax.Array
    ) -> jax.Array:
        if is_recording():
            return exponentials
        return self.in_place(
            lambda *buffers: rescale.run_rescale(self.head, self.device, buffers),
            *(exponentials, self.references(maxima), *how, skips.astype(np.int32)),
        )

    def rescaled(self, exponentials: Any, maxima: jax.Array, how: Rescaling) -> Any:
        return self.rescale(exponentials, maxima, how, skips=jnp.zeros_like(how.labels))

    @property
    def _gradient_dtype(self) -> str:
        return KERNEL_DTYPES[self.loss.gradient_dtype.name]

    def product_for_x(self, gradient: jax.Array, w: jax.Array, *inputs: jax.Array) -> jax.Array:
        dtype = self._gradient_dtype
        problem = self.head.gradient_of_x(len(gradient), dtype, has_factors=len(inputs) > 1)
        shape, note = (problem.m, problem.n), "the loss's gradient for x"
        return self._multiply(problem, [gradient, w, *inputs], [shape], note)[0]

    def gradient_of_x(self, gradient: Any, w: jax.Array, scale: jax.Array) -> jax.Array:
        return self.product_for_x(gradient, w, scale)

    def gradient_of_w(
        self, gradient: Any, x: jax.Array, scale: jax.Array, total: Any, *, is_last: bool
    ) -> jax.Array:
        adds, dtype = total is not None, self._gradient_dtype if is_last else None
        problem = self.head.gradient_of_w(len(x), dtype, adds=adds)
        shape = problem.result.rows, problem.result.columns
        is_transposed = self.is_transposed if is_last else self.head.has_transposed_total
        return self._multiply(
            problem,
            [x, gradient, scale, total] if adds else [x, gradient, scale],
            [shape[::-1] if is_transposed else shape],
            "the loss's gradient for w",
            accumulates=adds and not is_last,
        )[0]
