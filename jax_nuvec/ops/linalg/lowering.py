"""From a factorisation or a solve to its system, its record and its custom call."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import jax

from jax_nuvec.gemm.matrix import Matrix
from jax_nuvec.jaxprs.views import View, dense_strides, see_through, shape_of
from jax_nuvec.ops.base.lowering import (
    Call,
    Lowering,
    NoKernel,
    is_partitioned_by_xla,
    why_no_dtype,
)
from jax_nuvec.ops.base.records import Record, on_shards
from jax_nuvec.ops.linalg import dense, gain, panels, recursion, reference
from jax_nuvec.ops.linalg.blocks import Step
from jax_nuvec.ops.linalg.records import facts_of_steps, plain_record
from jax_nuvec.ops.linalg.reference import Cholesky, Solve
from jax_nuvec.ops.linalg.sharding import ShardedSystems
from jax_nuvec.ops.linalg.system import System, conjugate_of
from jax_nuvec.ops.sharding import automatic_mesh, explicit_mesh
from jax_nuvec.runtime import custom_call, surroundings
from jax_nuvec.runtime.device import Device

How = TypeVar("How", Cholesky, Solve)
DTYPES = {"float32": "f32", "complex64": "c64"}


def run_steps(
    system: System, steps: tuple[Step, ...], device: Device, operands: Sequence[Any], like: Any
) -> jax.Array:
    program = recursion.program_of(system, steps, device)
    return custom_call.run_program(custom_call.LINALG_TARGET, program, operands, like)


def _matrix(shape: Sequence[int], view: View, dtype: str, buffer: int) -> Matrix | None:
    """None unless the batch has one stride, and rows or columns are contiguous."""
    (*batch, rows, columns), (*strides, down, across) = shape, view.strides
    stride = next((x for x, size in zip(strides[::-1], batch[::-1], strict=True) if size > 1), 0)
    own = [x for x, size in ((down, rows), (across, columns)) if size > 1]
    if strides != [stride * x for x in dense_strides(batch)] or (own and min(own) != 1):
        return None
    return Matrix(dtype, rows, columns, down, across, (stride,), buffer, conjugated=view.conjugated)


class _SystemLowering(Lowering[How]):
    why_empty = "the array is empty"
    kernel: ClassVar[str]

    def system(self, matrices: int, *arrays: Matrix) -> System:
        """`arrays` are the operands and the result, with their own axes."""
        raise NotImplementedError

    def record(self, **facts: Any) -> Record:
        order = self.avals[1].shape[-1] if isinstance(self.how, Solve) else None
        return plain_record(self.avals[0].shape, self.avals[0].dtype.name, order, **facts)

    def why_no_kernel(self) -> str | None:
        return why_no_dtype(self.avals, DTYPES) or self.why_no_launch()

    def check_fall_back(self, why: NoKernel) -> None:
        self.options = reference.options_on_fall_back(self.how)
        super().check_fall_back(NoKernel(str(why)) if self.how.is_optional else why)

    def _read(self, buffer: int, value: Any) -> tuple[Any, Matrix]:
        """Only a triangle is read through a conjugate."""
        shape, dtype = shape_of(value), DTYPES[self.avals[0].dtype.name]
        views = see_through(value, conjugates=buffer > 0), View(value, dense_strides(shape))
        return next((x.source, y) for x in views if (y := _matrix(shape, x, dtype, buffer)))

    def _planned(self) -> tuple[list[Any], System, tuple[Step, ...]]:
        shape, count = self.avals[0].shape, len(self.operands)
        sources, arrays = zip(*(self._read(*x) for x in enumerate(self.operands)), strict=True)
        result = _matrix(shape, View(None, dense_strides(shape)), arrays[0].dtype, count)
        assert result
        system = self.system(math.prod(shape[:-2]), *arrays, result)
        levels = surroundings.levels_of(self.ctx)
        is_alike = replace(arrays[0], buffer=count) == result and shape_of(sources[0]) == shape
        if is_alike and levels and surroundings.is_expendable(levels[0].eqn.invars[0], levels):
            system = replace(system, is_in_place=True)
        return list(sources), system, self.steps(system)

    def steps(self, system: System) -> tuple[Step, ...]:
        may_return = self.how.is_optional and not self.options.insists_on_kernel
        if may_return and (reason := gain.why_too_small(system, self.device)):
            raise NoKernel(reason)
        steps = recursion.steps_of(system, self.device, self.options.constraints)
        if may_return and (reason := gain.why_no_gain(system, steps, self.device)):
            raise NoKernel(reason)
        return steps

    def plan(self) -> Call:
        sources, system, steps = self._planned()
        like = jax.ShapeDtypeStruct(self.avals[0].shape, self.avals[0].dtype)
        run = functools.partial(run_steps, system, steps, self.device)
        facts = facts_of_steps(system, steps, self.device, automatic_mesh.mesh_notes(self.ctx))
        return self.call(self.record(kernel=self.kernel, **facts), lambda *x: run(x, like), sources)

    def plan_on_mesh(self) -> Call:
        self._planned()  # If the whole gains nothing, neither does a shard.
        if (mesh := explicit_mesh.if_explicit(self.ctx)) is None:
            return automatic_mesh.plan(self, ShardedSystems)
        sharded = ShardedSystems(self)
        spread = explicit_mesh.spread_of(self.avals[0], sharded.stored[0], mesh)
        layout = sharded.layout(mesh.shape, [spread])
        shards = math.prod(mesh.shape[axis] for axes in layout.values() for axis in axes)
        lower = on_shards(shards)(explicit_mesh.lower)
        return Call(None, lambda: lower(self.ctx, self.operands, sharded, layout, mesh))


class CholeskyLowering(_SystemLowering[Cholesky]):
    work, kernel = "Cholesky factorisation", "cholesky"
    reference = reference.cholesky

    def system(self, matrices: int, *arrays: Matrix) -> System:
        return System.of_cholesky(matrices, *arrays)


class SolveLowering(_SystemLowering[Solve]):
    work, kernel = "triangular solve", "triangular_solve"
    reference = reference.solve

    def system(self, matrices: int, *arrays: Matrix) -> System:
        (b, a, result), how = arrays, self.how
        if how.left_side:
            b, result = b.transposed, result.transposed
        is_transposed = how.transpose_a == how.left_side
        a = a.transposed if is_transposed else a
        triangle = conjugate_of(a) if how.conjugate_a else a
        return System(matrices, b, triangle, result, how.lower != is_transposed, how.unit_diagonal)


class MultiplyLowering(SolveLowering):
    """Wherever panels do not serve, it is a plain product of ours, with that one's record."""

    work, kernel = "product by a triangle", "triangular_product"
    reference = dense.by_triangle

    def record(self, **facts: Any) -> Record:
        record = super().record(**facts)
        return replace(record, notes=(f"a {self.work}", *record.notes[1:]))

    def steps(self, system: System) -> tuple[Step, ...]:
        return panels.steps_of(system, self.device, self.options.constraints)

    def elsewhere(self) -> Any:
        return self.inline(dense.by_triangle)

    def for_cuda(self) -> Any:
        has_kernel = not (self.why_no_kernel() or is_partitioned_by_xla(self.ctx))
        if has_kernel and self.avals[0].size and panels.is_worth_panels(self.avals[1].shape[-1]):
            with contextlib.suppress(NoKernel):
                if not gain.why_too_small(self._planned()[1], self.device):
                    return super().for_cuda()
        return self.elsewhere()
