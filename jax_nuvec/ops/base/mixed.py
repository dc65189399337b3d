"""Products whose operands are floats of two dtypes."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jax_nuvec.epilogue.translation import FLOATS
from jax_nuvec.gemm.problem import Accuracy
from jax_nuvec.ops.base.lowering import Call, Lowering
from jax_nuvec.ops.base.precision import accuracy_of
from jax_nuvec.ops.base.records import note_on_widening

_F32 = np.dtype(np.float32)


def must_widen(lowering: Lowering[Any]) -> bool:
    """Kernels read 16 bits beside f32 in place, but not for true f32 or in every tile and order."""
    dtypes, options = {x.dtype for x in lowering.avals[:2]}, lowering.options
    if len(dtypes) == 1 or not dtypes <= set(FLOATS):
        return False
    is_free = not (options.batch_invariant or options.tile)
    is_rounded = accuracy_of(lowering.how.precision, _F32) is Accuracy.TF32
    return not (_F32 in dtypes and is_free and is_rounded)


def widened_call(lowering: Lowering[Any], factors: int = 2) -> Call | None:
    """The same product of f32 copies of its first operands, if it needs them.

    Made any earlier, a copy would be saved for the backward pass.
    """
    if not must_widen(lowering):
        return None
    notes = (
        note_on_widening(name, x.dtype, _F32, x.size)
        for name, x in zip(("a", "b", "the gate"), lowering.avals[:factors], strict=False)
        if x.dtype != _F32
    )
    noted = replace(lowering.how, options=lowering.options.noting(*notes))

    def run(*operands: jax.Array, product: Any) -> Any:
        wide = (x.astype(_F32) for x in operands[:factors])
        return lowering.ctx.primitive.bind(*wide, *operands[factors:], product=noted)

    return Call(None, lambda: lowering.inline(run))
