"""`QuantizedWeight`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_nuvec.gemm.packing import BLOCK_DEPTH, Packing
from jax_nuvec.ops.base.settings import current_options
from jax_nuvec.ops.dequantize.primitive import dequantize
from jax_nuvec.ops.dequantize.reference import Dequantization


class Format(NamedTuple):
    packing: Packing
    padding: tuple[int, int]
    dtype: np.dtype


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    format: Format
    stored: tuple[jax.Array, ...]
    order: jax.Array | None = None
    """With act-order, [..., K, 1]: for each stored row, the weight's row that it is."""

    def tree_flatten(self) -> tuple[Any, Format]:
        return (self.stored, self.order), self.format

    @classmethod
    def tree_unflatten(cls, format: Format, leaves: Any) -> "QuantizedWeight":
        return cls(format, *leaves)

    @property
    def shape(self) -> tuple[int, ...]:
        (codes, scales, *_), (of_k, of_n) = self.stored, self.format.padding
        return *codes.shape[:-2], codes.shape[-2] * BLOCK_DEPTH - of_k, scales.shape[-1] - of_n

    @property
    def dtype(self) -> np.dtype:
        return self.format.dtype

    def _as_stored(self, dtype: DTypeLike) -> jax.Array:
        """Dequantised, with the rows in their stored order."""
        how = Dequantization(*self.format[:2], np.dtype(dtype), current_options())
        return dequantize(how, *self.stored)

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        values = self._as_stored(self.dtype if dtype is None else dtype)
        if self.order is None:
            return values
        return jax.numpy.take_along_axis(values, self.order.argsort(-2), -2)
