"""The two products of a layer's backward pass that have more than one pair of operands."""

import functools
from dataclasses import dataclass, replace

import jax
import numpy as np

from jax_nuvec.epilogue.evaluation import widened
from jax_nuvec.gemm.problem import Output, Rest
from jax_nuvec.jaxprs.views import dense_strides
from jax_nuvec.ops.base.precision import Precision
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.ragged.compound import Compound, CompoundLowering, Statement
from jax_nuvec.ops.ragged.fused import Fused, multiply_traced
from jax_nuvec.ops.ragged.groups import Grouping
from jax_nuvec.ops.ragged.lowering import view_of_weights
from jax_nuvec.ops.ragged.primitive import multiply
from jax_nuvec.ops.ragged.problems import operand
from jax_nuvec.ops.ragged.reference import Form, RaggedProduct


@dataclass(frozen=True)
class WeightGradients(Compound):
    """Each group's `gathered(a).T @ b`, for one `b` or two. A `Grouping`'s operands follow."""

    precision: Precision
    dtype: np.dtype
    options: Options
    is_transposed: bool = False
    """Whether each result is `b.T @ gathered(a)`."""
    form = Form.TN

    def definition(self, *operands: jax.Array) -> list[jax.Array]:
        (a, *others), grouping = operands[:-3], Grouping(*operands[-3:])
        rows = grouping.gathered(a, self.options)
        product = RaggedProduct(Form.TN, self.precision, self.dtype, self.options)
        pairs = ((b, rows) if self.is_transposed else (rows, b) for b in others)
        return [multiply(product, *pair, grouping.sizes) for pair in pairs]

    def statement(self, lowering: CompoundLowering) -> Statement:
        (a, b, *gates), sizes = lowering.ctx.avals_in[:-3], lowering.ctx.avals_in[-3]
        shapes = [(b.shape[0], a.shape[1]), b.shape, sizes.shape]
        bare = lowering.problem(Form.TN, shapes, dense_strides(b.shape))
        assert bare.groups
        shape = lowering.avals[-1].shape
        result = operand(bare.result.dtype, shape, dense_strides(shape), 0, self.is_transposed)
        outputs = (Output(result, x) for x in ("sum", "x0")[: 1 + len(gates)])
        problem = replace(bare, outputs=tuple(outputs), gate=bare.b if gates else None)
        return Statement(problem.with_groups(bare.groups._replace(gathers=True)), lowering.operands)


@dataclass(frozen=True)
class SummedProducts(Compound):
    """`a @ b.T` plus another such product, in each group. Rows past the groups are undefined."""

    precision: Precision
    dtype: np.dtype
    options: Options
    form = Form.NT

    def _product(self, dtype: np.dtype) -> RaggedProduct:
        return RaggedProduct(Form.NT, self.precision, dtype, self.options)

    def definition(self, *operands: jax.Array) -> list[jax.Array]:
        a, b, other_a, other_b, sizes = operands
        product = functools.partial(multiply, self._product(widened(self.dtype)))
        return [(product(a, b, sizes) + product(other_a, other_b, sizes)).astype(self.dtype)]

    def plainer(self, why: str, *operands: jax.Array) -> list[jax.Array]:
        a, b, other_a, other_b, sizes = operands
        other = multiply(self._product(widened(self.dtype)), other_a, other_b, sizes)
        traced = jax.make_jaxpr(lambda acc, other: acc + other)(other, other)
        product = Fused.like(self._product(self.dtype))
        return multiply_traced(product, traced, [a, b], [other], {}, Grouping(sizes))

    def statement(self, lowering: CompoundLowering) -> Statement:
        (a, b, _, _, sizes), sources = lowering.ctx.avals_in, list(lowering.operands)
        first, second = (view_of_weights(x, b.shape) for x in sources[1:4:2])
        if is_seen := first.strides == second.strides:
            sources[1:4:2] = first.source, second.source
        strides = first.strides if is_seen else dense_strides(b.shape)
        bare = lowering.problem(Form.NT, [a.shape, b.shape, sizes.shape], strides)
        assert bare.groups
        problem = replace(bare, second=(bare.a, bare.b))
        return Statement(problem.with_groups(bare.groups._replace(rest=Rest.SKIPPED)), sources)
