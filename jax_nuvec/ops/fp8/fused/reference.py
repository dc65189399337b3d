"""A fused FP8 product's parameters, and its definition in plainer products."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_nuvec.epilogue.evaluation import Epilogue
from jax_nuvec.gemm.problem import Rest
from jax_nuvec.ops.base.precision import resolve_precision
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.dot.reference import NO_EPILOGUE
from jax_nuvec.ops.fp8.scaled.primitive import multiply_scaled
from jax_nuvec.ops.fp8.scaled.reference import ScaledProduct
from jax_nuvec.ops.fp8.scales import dequantized
from jax_nuvec.ops.ragged.fused import Fused
from jax_nuvec.ops.ragged.groups import Grouping
from jax_nuvec.ops.ragged.primitive import multiply
from jax_nuvec.ops.ragged.reference import Form, RaggedProduct

_F32 = np.dtype(np.float32)


class Operands(NamedTuple):
    factors: Sequence[Any]
    """The values and then the scales of a, b and any gate. K is their last axis."""
    inputs: Sequence[Any]
    sizes: Sequence[Any]
    """Those of the groups, if it is ragged."""


@dataclass(frozen=True)
class FusedScaled:
    """Its operands have one rank, and their leading axes broadcast. Each output is a result.

    If it is ragged they are matrices, apart from the weights of a ragged M.
    """

    dtype: np.dtype
    options: Options
    outputs: tuple[Epilogue, ...] = NO_EPILOGUE
    has_gate: bool = False
    unfused_dtype: np.dtype | None = None
    """If it stands for separate steps, the dtype of their products. It may return to them."""
    ragged: str | None = None
    """The axis, "m" or "k". Each group of a ragged K is whole blocks."""
    rest: Rest = Rest.EPILOGUE
    per_group: frozenset[int] = frozenset()
    """The places, among the inputs, of those that have a row for each group."""
    row_sums: int = 0
    """How many of a ragged M's outputs, the last ones, are summed along each row, in f32."""
    has_whole_blocks: bool = False
    """Whether each group of a ragged M is whole blocks of rows."""

    def named(self, operands: Sequence[Any]) -> Operands:
        first, end = 6 if self.has_gate else 4, len(operands) - bool(self.ragged)
        return Operands(operands[:first], operands[first:end], operands[end:])

    def __str__(self) -> str:
        return " ".join([*self.outputs[0].primitives, *["gated"] * self.has_gate, self.dtype.name])


def _of_groups(product: FusedScaled, given: Operands) -> list[jax.Array]:
    a, *weights = map(dequantized, given.factors[::2], given.factors[1::2])
    (sizes,), options = given.sizes, product.options.noting("XLA widens the FP8 operands")
    form = Form.NT if product.ragged == "m" else Form.TN
    bare = RaggedProduct(form, resolve_precision("highest"), _F32, options)
    if form is Form.TN:
        return [multiply(bare, a.T, weights[0].T, sizes).astype(product.dtype)]
    fused = Fused.like(
        replace(bare, dtype=product.dtype, options=product.options),
        rest=product.rest,
        per_group=product.per_group,
        row_sums=product.row_sums,
    )
    arguments = [multiply(bare, a, b, sizes) for b in weights]
    arguments += fused.by_rows(given.inputs, sizes, a.shape[0])
    return fused.sunk([x.apply(*arguments) for x in product.outputs], Grouping(sizes))


def _dense(product: FusedScaled, given: Operands) -> list[jax.Array]:
    (a, a_scale, *weights), dtype = given.factors, product.unfused_dtype or _F32
    accumulators = [
        multiply_scaled(ScaledProduct(dtype, product.options), a, b, a_scale, b_scale)
        for b, b_scale in zip(weights[::2], weights[1::2], strict=True)
    ]
    shape = jnp.broadcast_shapes(*(x.shape for x in (*accumulators, *given.inputs)))
    values = (x.apply(*accumulators, *given.inputs) for x in product.outputs)
    return [jnp.broadcast_to(x, shape).astype(product.dtype) for x in values]


def reference(*operands: jax.Array, product: FusedScaled) -> list[jax.Array]:
    return (_of_groups if product.ragged else _dense)(product, product.named(operands))
