"""Lowers a fused FP8 product to our kernel, or else to plainer products."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from jax_nuvec.gemm.matrix import TMA_ALIGNMENT
from jax_nuvec.gemm.problem import Groups
from jax_nuvec.ops.base.lowering import Call, NoKernel
from jax_nuvec.ops.base.records import Record
from jax_nuvec.ops.dot import absorption
from jax_nuvec.ops.fp8 import own_kernel
from jax_nuvec.ops.fp8.base import Fp8Lowering
from jax_nuvec.ops.fp8.fused.reference import FusedScaled, Operands, reference
from jax_nuvec.ops.fp8.own_kernel import OwnPlan
from jax_nuvec.ops.fp8.quantize.absorption import Absorption
from jax_nuvec.ops.fp8.stacks import as_stacks
from jax_nuvec.runtime import surroundings

ON_A_MESH = "only bare FP8 products are divided over a mesh outside shard_map"


def _stacks(product: FusedScaled, shape: Sequence[int], *operands: jax.Array) -> Operands:
    (a, a_scale, *weights), inputs, sizes = given = product.named(operands)
    if product.ragged:
        factors = [x.reshape(-1, *x.shape[-2:]) for x in given.factors]
        inputs = [x[:, None] if i in product.per_group else x[None] for i, x in enumerate(inputs)]
        return Operands(factors, inputs, sizes)
    factors = []
    for b, b_scale in zip(weights[::2], weights[1::2], strict=True):
        stacks = as_stacks(tuple(shape), a, b, a_scale, b_scale, *inputs)
        factors += stacks[1:4:2]
    return Operands([*stacks[0:4:2], *factors], stacks[4:], ())


class FusedLowering(Fp8Lowering[FusedScaled]):
    work = "FP8 product"
    reference = reference

    def record(self, **facts: Any) -> Record:
        (a, _, b, *_), (*batch, m, n) = self.avals, self.ctx.avals_out[0].shape
        dtype = " and ".join(dict.fromkeys([a.dtype.name, b.dtype.name]))
        count = 1 if self.how.ragged else math.prod(batch)
        return Record(count, m, n, a.shape[-1], dtype, self.how.dtype.name, **facts)

    def check_fall_back(self, why: NoKernel) -> None:
        """Allows it: `in_xla` binds plainer products, and each checks its own fall-back."""

    def for_cuda(self) -> Any:
        return absorption.placeholder(self) or super().for_cuda()

    def elsewhere(self) -> Any:
        return self.inline(reference)

    def in_xla(self, reason: str) -> Any:
        has_steps = any(x.primitives for x in self.how.outputs)
        notes = [f"XLA applies the epilogue, since {reason}"] * has_steps
        noted = replace(self.how, options=self.options.noting(*notes))
        return self.inline(lambda *operands, product: reference(*operands, product=noted))

    def plan_on_mesh(self) -> Call:
        raise NoKernel(ON_A_MESH)

    def plan(self) -> Call:
        how, shape = self.how, self.ctx.avals_out[0].shape
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.ctx.avals_in]
        if how.has_gate and types[2:4] != types[4:6]:
            raise NoKernel("only one of its weights is mapped")
        stack = functools.partial(_stacks, how, shape)
        factors, inputs, sizes = jax.eval_shape(stack, *types)
        is_optional = how.unfused_dtype is not None and not how.ragged
        if is_optional and own_kernel.has_strips_only(factors):
            raise NoKernel("with 1×128 scales on both sides, cuBLASLt gains more than fusing saves")
        groups = Groups(how.ragged, sizes[0].size, rest=how.rest) if how.ragged else None
        stored = own_kernel.codes_behind(how.named(self.operands).factors[2::2], factors[2::2])
        packing = stored[0].packing if stored else None
        problem = own_kernel.problem_of(
            factors, inputs, how.outputs, how.dtype, groups, how.row_sums, packing
        )
        if not (own := own_kernel.plan_for(problem, self.device, self.options)):
            raise NoKernel(f"no FP8 kernel of ours runs it on the {self.device.name}")
        notes = (f"{groups.stride} ragged groups",) if groups else ()
        own, taken = self._quantizing(own)
        own, count = self._in_place(own), len(self.ctx.avals_out)

        def run(*operands: jax.Array) -> list[jax.Array]:
            factors, inputs, sizes = stack(*operands[: len(types)])
            written = own.run(factors, [*inputs, *sizes], taken.likes, operands[len(types) :])
            written = list(taken.with_unstored(written, self.ctx.avals_out[0]))
            pairs = zip(written, self.ctx.avals_out, strict=False)
            return [*(x.reshape(like.shape) for x, like in pairs), *written[count:]]

        def emit() -> Any:
            values = call.emit()
            taken.hand_over(values[count:])
            return values[:count]

        call = self.call(
            own.record(self.record(notes=notes), how.outputs, factors),
            run,
            [*self.operands, *(x.values[0] for x in stored)],
        )
        taken.hand_over(())
        return call._replace(emit=emit)

    def _quantizing(self, plain: OwnPlan) -> tuple[OwnPlan, Absorption]:
        """With the quantisations of its results in its epilogue, if that should be faster."""
        if taken := Absorption.of(self, plain.problem, self.how.has_whole_blocks):
            own = own_kernel.plan_for(taken.applied_to(plain.problem), self.device, self.options)
            saved = taken.saved_microseconds(plain.problem, self.device.rates.passes)
            if own and own.microseconds < plain.microseconds + saved:
                return own, taken
        return plain, Absorption([])

    def _in_place(self, own: OwnPlan) -> OwnPlan:
        """A backward pass writes its slopes over the pre-activations, where memory peaks."""
        levels, problem = surroundings.levels_of(self.ctx), own.problem
        # XLA would wrap the call in a fusion with a loop's slices, which need not keep an alias.
        if not levels or surroundings.is_in_loop(levels) or not own.plan.may_overwrite:
            return own
        # Split-K's reduction and unaligned stores finish one output before they start the next.
        if own.plan.splits > 1 or problem.result.alignment < TMA_ALIGNMENT:
            return own
        given = zip(problem.inputs, self.how.named(levels[0].eqn.invars).inputs, strict=True)
        spent = [
            x.buffer
            for x, atom in given
            if replace(x, buffer=problem.result.buffer) == problem.result
            and atom.aval.shape == self.ctx.avals_out[0].shape
            and surroundings.is_last_read(atom, levels)
        ]
        return own._replace(plan=replace(own.plan, overwrites=tuple(spent[: len(problem.outputs)])))
