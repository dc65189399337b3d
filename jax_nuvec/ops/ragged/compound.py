"""The primitive for ragged work that one kernel may do, and that otherwise runs as plainer work."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.extend.core import set_current_trace
from jax.interpreters import ad, partial_eval

from jax_nuvec.epilogue.evaluation import Epilogue, jvp_of, vary_like
from jax_nuvec.gemm.plan import Plan
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.ops.base.lowering import Call, NoKernel
from jax_nuvec.ops.base.mixed import must_widen
from jax_nuvec.ops.base.primitive import dce_rule, define, types_of
from jax_nuvec.ops.base.records import Record
from jax_nuvec.ops.dot.derivative import transpose_of
from jax_nuvec.ops.ragged.lowering import GroupedLowering
from jax_nuvec.ops.ragged.reference import Form, dimensions
from jax_nuvec.ops.ragged.row_sums import run_with_row_sums


class Statement(NamedTuple):
    """Work as the planner takes it."""

    problem: Problem
    sources: Sequence[Any]
    """The values of the primitive's operands. Those after the problem's buffers are not read."""
    notes: Sequence[str] = ()
    epilogues: tuple[Epilogue, ...] = ()
    is_tunable: bool = False


class Compound(ABC):
    """The primitive's parameter. It has a `precision`, a `dtype` and `options`."""

    form: Form

    @abstractmethod
    def definition(self, *operands: jax.Array) -> list[jax.Array]:
        """In bare ragged products, which can be differentiated, mapped and sharded."""

    @abstractmethod
    def statement(self, lowering: "CompoundLowering") -> Statement:
        """May raise `NoKernel`."""

    def plainer(self, why: str, *operands: jax.Array) -> list[jax.Array]:
        """What runs where one kernel cannot."""
        return self.definition(*operands)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return jvp_of(self.definition, primals, tangents)

    def keeping(self, used: Sequence[bool]) -> Self | None:
        """The same with only these results, if it can drop the others."""
        return None

    @property
    def primal(self) -> Self:
        """The same without its derivative rules, so that equal eager calls share a program."""
        return self

    def bind(self, *operands: jax.Array) -> list[jax.Array]:
        return compound_p.bind(*vary_like(operands), product=self)


class CompoundLowering(GroupedLowering[Any]):
    def why_no_kernel(self) -> str | None:
        # After the factors, the only int32 operands are sizes and indices.
        given = self.ctx.avals_in
        values = [*given[:2], *(x for x in given[2:] if x.dtype != jnp.int32), *self.ctx.avals_out]
        return self.why_no_groups(values) or ("it widens an operand" if must_widen(self) else None)

    def check_fall_back(self, why: NoKernel) -> None:
        """Allows it: `in_xla` runs plainer products, and each checks its own fall-back."""

    def elsewhere(self) -> Any:
        return self.inline(lambda *operands, product: product.definition(*operands))

    def in_xla(self, reason: str) -> Any:
        return self.inline(lambda *operands, product: product.plainer(reason, *operands))

    def plan_on_mesh(self) -> Call:
        raise NoKernel("only bare ragged products are divided over a mesh outside shard_map")

    def plan(self) -> Call:
        problem, sources, notes, epilogues, is_tunable = self.how.statement(self)
        stored = self.ctx.avals_out[: len(self.ctx.avals_out) - len(problem.reductions)]
        likes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in stored]

        def run(plan: Plan, *operands: jax.Array) -> list[jax.Array]:
            read = operands[: plan.problem.sinks[0].matrix.buffer]
            return run_with_row_sums(plan, self.device, read, likes)

        return self.planned(problem, epilogues, notes, run, sources, is_tunable=is_tunable)


def plain_record(avals: Sequence[Any], product: Any, **facts: Any) -> Record:
    """Of its first two operands."""
    a, b = avals[:2]
    sizes = dimensions(product.form, a.shape, b.shape)
    return Record(1, *sizes, a.dtype.name, product.dtype.name, **facts)


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], *, product: Compound) -> Any:
    results = jax.vmap(product.definition, tuple(axes))(*operands)
    return results, [0] * len(results)


def _partial_eval(trace: Any, *tracers: Any, product: Compound) -> Any:
    """Some results may be known though others are not."""
    if all(x.is_known() for x in tracers):
        return trace.default_process_primitive(compound_p, tracers, {"product": product})
    with set_current_trace(trace):
        return product.definition(*tracers)


compound_p = define(
    "nuvec_compound_ragged_product",
    CompoundLowering,
    _batch,
    abstract_eval=lambda *operands, product: types_of(product.definition, *operands),
    multiple_results=True,
    for_eager_calls=lambda product: {"product": product.primal},
)
ad.primitive_jvps[compound_p] = lambda primals, tangents, product: product.jvp(primals, tangents)
ad.primitive_transposes[compound_p] = lambda given, *operands, product: transpose_of(
    product.definition, given, operands
)
partial_eval.dce_rules[compound_p] = dce_rule(lambda product, used: product.keeping(used))
partial_eval.custom_partial_eval_rules[compound_p] = _partial_eval
