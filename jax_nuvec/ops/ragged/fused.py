"""A ragged product with an epilogue, which may have a gate, gather its rows and sum along them."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr

from jax_nuvec.epilogue.evaluation import Epilogue
from jax_nuvec.epilogue.translation import FLOATS, Translation, Untranslatable
from jax_nuvec.gemm.problem import Output, Rest
from jax_nuvec.jaxprs.views import View, dense_strides
from jax_nuvec.ops.base.contraction import Contraction
from jax_nuvec.ops.base.precision import KERNEL_DTYPES
from jax_nuvec.ops.dot import absorption, pairs
from jax_nuvec.ops.dot import lowering as dense
from jax_nuvec.ops.dot.reference import Operands, Product
from jax_nuvec.ops.ragged import fused_autodiff
from jax_nuvec.ops.ragged.compound import Compound, CompoundLowering, Statement
from jax_nuvec.ops.ragged.groups import EXPANDS, Grouping, expanded, shielded
from jax_nuvec.ops.ragged.lowering import view_of_weights
from jax_nuvec.ops.ragged.primitive import multiply, ragged_product_p
from jax_nuvec.ops.ragged.problems import epilogue_input
from jax_nuvec.ops.ragged.reference import GROUPS, INNER, OUTER, ROWS, Form, RaggedProduct
from jax_nuvec.ops.ragged.row_sums import with_row_sums

CONTRACTIONS: dict[Form | None, Contraction] = {
    Form.NN: Contraction((ROWS, INNER), (GROUPS, INNER, OUTER), (ROWS, OUTER)),
    Form.NT: Contraction((ROWS, INNER), (GROUPS, OUTER, INNER), (ROWS, OUTER)),
}


@dataclass(frozen=True)
class Fused(Product, Compound):
    """Its operands are a dense product's, and then a `Grouping`'s."""

    form: Form = Form.NN
    rest: Rest = Rest.EPILOGUE
    per_group: frozenset[int] = frozenset()
    """The places, among the inputs, of those that have a row for each group."""
    gathers: bool = False
    row_sums: int = 0
    """How many of the outputs, the last ones, are summed along each row, in f32."""

    @classmethod
    def like(cls, product: RaggedProduct, **fields: Any) -> Self:
        form, how = product.form, (product.precision, product.dtype, None, product.options)
        return cls(CONTRACTIONS[form], *how, form=form, **fields)

    def apart(self, operands: Sequence[Any]) -> tuple[Operands[Any], Grouping]:
        end = len(operands) - (len(Grouping._fields) if self.gathers else 1)
        return self.named(operands[:end]), Grouping(*operands[end:])

    def ragged(self, dtype: Any) -> RaggedProduct:
        return RaggedProduct(self.form, self.precision, dtype, self.options)

    def accumulators(self, a: jax.Array, weights: Sequence[jax.Array], sizes: Any) -> list[Any]:
        bare = self.ragged(self.bare(a.dtype).dtype)
        if self.pair_axis is None:
            return [multiply(bare, a, weight, sizes) for weight in weights]
        return jnp.split(multiply(bare, a, lax.collapse(weights[0], 2), sizes), 2, axis=1)

    def by_rows(self, inputs: Sequence[jax.Array], sizes: Any, length: int) -> list[jax.Array]:
        return [
            expanded(x, sizes, length, self.options.noting(EXPANDS)) if i in self.per_group else x
            for i, x in enumerate(inputs)
        ]

    def sunk(self, values: Sequence[jax.Array], grouping: Grouping) -> list[jax.Array]:
        """The results, from each output's values."""
        if self.rest is Rest.ZERO:
            values = [
                jnp.where(grouping.in_groups(x.shape[0]), x, jnp.zeros_like(x)) for x in values
            ]
        stored = len(values) - self.row_sums
        results = [x.astype(self.dtype) for x in values[:stored]]
        results = [jnp.stack(results[:2], -2), *results[2:]] if self.stacks_pair else results
        return [*results, *(x.sum(1) for x in values[stored:])]

    def applied(
        self, outputs: Sequence[Epilogue], arguments: Sequence[jax.Array], grouping: Grouping
    ) -> list[jax.Array]:
        """The results, from the accumulators and the inputs. They can be differentiated."""
        has_inputs = len(arguments) > 1 + self.has_gate
        if self.rest is Rest.ZERO and has_inputs:
            in_groups = grouping.in_groups(arguments[0].shape[0])
            arguments = [shielded(x, in_groups) for x in arguments]
        return self.sunk([x.apply(*arguments) for x in outputs], grouping)

    def _arguments(self, operands: Sequence[jax.Array]) -> tuple[list[jax.Array], Grouping]:
        (a, weights, inputs), grouping = self.apart(operands)
        a = grouping.gathered(a, self.options)
        arguments = self.accumulators(a, weights, grouping.sizes)
        return arguments + self.by_rows(inputs, grouping.sizes, a.shape[0]), grouping

    def definition(self, *operands: jax.Array) -> list[jax.Array]:
        return self.applied(self.outputs, *self._arguments(operands))

    def plainer(self, why: str, *operands: jax.Array) -> list[jax.Array]:
        (a, weights, inputs), grouping = self.apart(operands)
        if self.gathers:
            a = grouping.gathered(a, self.options)
            return replace(self, gathers=False).bind(a, *weights, *inputs, grouping.sizes)
        if self.has_gate and self.pair_axis is None:
            gate = self.accumulators(a, weights[1:], grouping.sizes)
            ungated = replace(
                self, has_gate=False, per_group=frozenset(i + 1 for i in self.per_group)
            )
            return ungated.bind(a, weights[0], *gate, *inputs, grouping.sizes)
        notes = [f"XLA applies the epilogue, since {why}"] if self.epilogue.primitives else []
        # Nothing differentiates a lowering, so its arguments need not be shielded.
        arguments, _ = replace(self, options=self.options.noting(*notes))._arguments(operands)
        return self.sunk([x.apply(*arguments) for x in self.outputs], grouping)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        if fused_autodiff.applies_to(self):
            return fused_autodiff.jvp_at_preactivations(self, primals, tangents)
        return Compound.jvp(self, primals, tangents)

    def keeping(self, used: Sequence[bool]) -> Self | None:
        stored = len(used) - self.row_sums
        if self.stacks_pair or not any(used[:stored]):
            return None
        return replace(
            self, outputs=tuple(compress(self.outputs, used)), row_sums=sum(used[stored:])
        )

    def statement(self, lowering: CompoundLowering) -> Statement:
        (a, weights, inputs), grouping = self.apart(lowering.ctx.avals_in)
        shape = (
            weights[0].shape
            if self.pair_axis is None
            else (*weights[0].shape[:2], weights[0].shape[3])
        )
        sources, given = list(lowering.operands), self.apart(lowering.operands)[0].weights
        views = [View(x, dense_strides(shape)) for x in given]
        if self.pair_axis is None:
            seen = [view_of_weights(x, shape) for x in given]
            views = seen if len({x.strides for x in seen}) == 1 else views
        sources[1 : 1 + len(views)] = (x.source for x in views)
        rows = grouping.tokens.shape[0] if grouping.tokens else a.shape[0]
        bare = lowering.problem(self.form, [(rows, a.shape[1]), shape, shape[:1]], views[0].strides)
        assert bare.groups
        expressions = [dense.expression_of(x, self.dtype) for x in self.outputs]
        problem = replace(
            bare,
            outputs=tuple(Output(bare.result, x) for x in expressions),
            inputs=tuple(
                epilogue_input(
                    KERNEL_DTYPES[x.dtype.name], x.shape, bare.result, i in self.per_group
                )
                for i, x in enumerate(inputs)
            ),
            gate=bare.b if self.has_gate else None,
            has_heavy_epilogue=self.has_heavy_epilogue,
        )
        groups = bare.groups._replace(rest=self.rest, gathers=self.gathers)
        problem = with_row_sums(problem, self.row_sums).with_groups(groups)
        if self.pair_axis is not None:
            problem = pairs.with_paired_weights(problem, problem.n)
        if self.stacks_pair:
            problem = pairs.with_paired_results(problem, problem.n)
        is_tunable = not (self.gathers or self.row_sums or self.has_pair)
        epilogues = tuple(x.primal for x in self.outputs)
        return Statement(problem, sources, dense.notes_on_epilogue(self), epilogues, is_tunable)


def multiply_traced(
    product: Fused,
    traced: ClosedJaxpr,
    factors: Sequence[jax.Array],
    arrays: Sequence[jax.Array],
    per_group: Mapping[int, jax.Array],
    grouping: Grouping,
) -> list[jax.Array]:
    """`traced` takes an accumulator for each weight, and then the arrays.

    `per_group` has, by place, the values from which some of the arrays were expanded.
    """
    a, *weights = factors
    bare = replace(product.bare(a.dtype), rest=Rest.EPILOGUE, row_sums=0)
    if bare.dtype == jnp.float32:
        try:
            if product.dtype not in FLOATS:
                raise Untranslatable(f"no kernel writes {product.dtype}")
            translation = Translation(traced, len(weights))
            outputs = translation.epilogues
        except Untranslatable as reason:
            bare = replace(bare, why_unfused=str(reason))
        else:
            sources = enumerate(translation.sources)
            kept = {
                i: x for i, source in sources for place, x in per_group.items() if source == place
            }
            inputs = (kept.get(i, x) for i, x in enumerate(translation.inputs(*arrays)))
            fused = replace(product, outputs=outputs, per_group=frozenset(kept))
            fused = fused.gated() if len(weights) > 1 else fused
            return fused.bind(*factors, *inputs, *grouping.operands)
    accumulators = [bare.bind(a, weight, *grouping.operands)[0] for weight in weights]
    if product.rest is Rest.ZERO:
        # Only an element-wise function can be given other values past the groups.
        with contextlib.suppress(Untranslatable):
            translation = Translation(traced, len(weights))
            arguments = [*accumulators, *translation.inputs(*arrays)]
            return product.applied(translation.epilogues, arguments, grouping)
    values = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *accumulators, *arrays)
    return product.sunk(values, grouping)


def _absorbing(
    product: RaggedProduct, outputs: tuple[Epilogue, ...], operands: Sequence[Any], inputs: Any
) -> list[jax.Array]:
    a, b, sizes = operands
    return Fused.like(product, outputs=outputs).bind(a, b, *inputs, sizes)


absorption.ABSORBERS[ragged_product_p.name] = absorption.Absorber(
    lambda eqn: eqn.params["product"].form is not Form.TN and eqn.invars[0].aval.ndim == 2,
    _absorbing,
)
