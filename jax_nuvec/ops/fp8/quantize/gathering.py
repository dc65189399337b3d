"""The primitive that quantises a matrix's rows in the order of some indices, with no copy first."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from jax_nuvec.epilogue.evaluation import vary_like
from jax_nuvec.ops.base.lowering import Call, NoKernel
from jax_nuvec.ops.base.primitive import define, one_by_one
from jax_nuvec.ops.fp8.base import define_no_derivative
from jax_nuvec.ops.fp8.quantize.kernel import QuantizePlan
from jax_nuvec.ops.fp8.quantize.lowering import QuantizeLowering
from jax_nuvec.ops.fp8.quantize.primitive import Stored, by_copy, quantize_p
from jax_nuvec.ops.fp8.quantize.reference import Quantization
from jax_nuvec.ops.ragged.groups import taken


def quantize_rows(x: jax.Array, indices: jax.Array, how: Quantization) -> dict[bool, Stored]:
    """An index of -1 gives a row of zeros."""
    return by_copy(_gathering_p.bind(*vary_like([x, indices]), how=how), how)


def _apart(x: jax.Array, *indices: jax.Array, how: Quantization) -> list[jax.Array]:
    noted = replace(how, options=how.options.noting("XLA gathers its rows"))
    return quantize_p.bind(taken(x, indices[0], 0), how=noted)


class _Lowering(QuantizeLowering):
    reference = _apart

    @property
    def x(self) -> Any:
        source, indices = self.ctx.avals_in
        return jax.ShapeDtypeStruct((*indices.shape, source.shape[1]), source.dtype)

    def completed(self, plan: QuantizePlan) -> QuantizePlan:
        return replace(plan, gathers=True)

    def check_fall_back(self, why: NoKernel) -> None:
        """Allows it: the quantisation that `in_xla` binds checks its own."""

    def in_xla(self, reason: str) -> Any:
        return self.inline(_apart)

    def plan_on_mesh(self) -> Call:
        raise NoKernel("its rows may be on other devices")


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], *, how: Quantization) -> Any:
    return one_by_one(lambda *x: _gathering_p.bind(*x, how=how), operands, axes)


_gathering_p = define("nuvec_quantize_rows", _Lowering, _batch, multiple_results=True)
define_no_derivative(_gathering_p)
