"""Lets a product find the quantised weight behind an operand, and decode it in its own kernel.

The dequantising call is marked with its packing. If nothing else reads its result, XLA drops it.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.interpreters import mlir

from jax_nuvec.gemm.packing import COLUMN_GRANULE, Packing
from jax_nuvec.jaxprs.views import (
    is_only_viewed,
    let_readers_place,
    producer_name,
    shape_of,
    unconstrained,
)

_ATTRIBUTE = "nuvec.packing"


class Stored(NamedTuple):
    packing: Packing
    values: Sequence[Any]
    """The codes, the scales and any zero points."""


def _call_of(value: Any) -> Any:
    """A loop may have put a barrier after it."""
    is_barrier = producer_name(value) == "stablehlo.optimization_barrier"
    return _call_of(value.owner.operands[0]) if is_barrier else value.owner


def marked(results: Sequence[Any], packing: Packing) -> Sequence[Any]:
    value = unconstrained(results[0])
    _call_of(value).attributes[_ATTRIBUTE] = mlir.ir.StringAttr.get(json.dumps(packing))
    let_readers_place(value)
    return results


def stored_behind(value: Any) -> Stored | None:
    if producer_name(value) is None or not hasattr(call := _call_of(value), "attributes"):
        return None
    if _ATTRIBUTE not in call.attributes:
        return None
    return Stored(Packing(*json.loads(call.attributes[_ATTRIBUTE].value)), list(call.operands))


def notes_on_columns(*columns: int) -> list[str]:
    """Given the widths of weights' scales. A shard's may not be what kernels read."""
    is_cut = any(x % COLUMN_GRANULE for x in columns)
    return [f"XLA pads the shard's codes to a multiple of {COLUMN_GRANULE} columns"] * is_cut


def notes_on(weights: Sequence[Stored]) -> list[str]:
    return notes_on_columns(*(shape_of(x.values[1])[-1] for x in weights))


def is_dropped(operation: Any) -> bool:
    """Whether it is such a call, and every product has read the weight itself."""
    return _ATTRIBUTE in operation.attributes and is_only_viewed(operation.results[0])
