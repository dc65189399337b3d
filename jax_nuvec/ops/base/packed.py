"""Lets a product find the quantised weight behind an operand, and decode it in its own kernel.

The dequantising call is marked with its packing. If nothing else reads its result, XLA drops it.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.interpreters import mlir

from jax_nuvec.gemm.packing import Packing
from jax_nuvec.jaxprs.views import is_only_viewed, producer_name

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
    _call_of(results[0]).attributes[_ATTRIBUTE] = mlir.ir.StringAttr.get(json.dumps(packing))
    return results


def stored_behind(value: Any) -> Stored | None:
    if producer_name(value) is None or not hasattr(call := _call_of(value), "attributes"):
        return None
    if _ATTRIBUTE not in call.attributes:
        return None
    return Stored(Packing(*json.loads(call.attributes[_ATTRIBUTE].value)), list(call.operands))


def is_dropped(operation: Any) -> bool:
    """Whether it is such a call, and every product has read the weight itself."""
    return _ATTRIBUTE in operation.attributes and is_only_viewed(operation.results[0])
