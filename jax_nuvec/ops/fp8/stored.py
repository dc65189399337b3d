"""A weight that is stored in FP8 meets quantised rows as it is, and is not quantised again.

A layer is given the dequantised array, like any other. It finds the stored one by that array.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_nuvec.gemm.matrix import SCALE_BLOCK
from jax_nuvec.gemm.packing import Packing
from jax_nuvec.ops.base import packed
from jax_nuvec.ops.base.primitive import types_of
from jax_nuvec.ops.dequantize.layout import unpack_codes
from jax_nuvec.ops.fp8.quantize.primitive import Stored
from jax_nuvec.ops.fp8.scales import E4M3

PACKING = Packing("e4m3", SCALE_BLOCK, "f32", has_zero_points=False)


@functools.partial(jax.jit, static_argnames="padding")
def _unpacked(codes: jax.Array, *, padding: tuple[int, int]) -> jax.Array:
    whole = lax.bitcast_convert_type(unpack_codes(codes, PACKING.codes), E4M3)
    return whole[..., : whole.shape[-2] - padding[0], : whole.shape[-1] - padding[1]].mT


def _lower(ctx: Any, codes: Any, **params: Any) -> Any:
    """Marked, so that our kernel reads the codes in place and XLA drops the copy."""
    return packed.marked(mlir.lower_fun(_unpacked, False)(ctx, codes, **params), PACKING)


_unpack_p = Primitive("nuvec_unpack")
_unpack_p.def_impl(_unpacked)
_unpack_p.def_abstract_eval(lambda x, **params: types_of(_unpacked, x, **params)[0])
mlir.register_lowering(_unpack_p, _lower, cacheable=False)
batching.fancy_primitive_batchers[_unpack_p] = lambda _, x, axes, **params: (
    (_unpack_p.bind(*x, **params), None)
    if axes[0] is None
    else (_unpack_p.bind(jnp.moveaxis(x[0], axes[0], 0), **params), 0)
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StoredWeight:
    codes: jax.Array
    scales: jax.Array
    padding: tuple[int, int] = field(metadata={"static": True})
    spans_k: bool = field(metadata={"static": True})
    columns_per_scale: int | None = field(metadata={"static": True})
    """None if a scale spans them all."""

    @property
    def with_k_last(self) -> Stored:
        """With each scale once."""
        values = _unpack_p.bind(self.codes, padding=self.padding)
        n = values.shape[-2]
        scales = self.scales[..., : 1 if self.spans_k else None, : n : self.columns_per_scale or n]
        return values, lax.bitcast_convert_type(scales, jnp.float32).mT


_known: ContextVar[list[tuple[jax.Array, StoredWeight]]] = ContextVar("stored")


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Around one call of a public function."""
    token = _known.set([])
    try:
        yield
    finally:
        _known.reset(token)


def remember(dequantized: jax.Array, stored: StoredWeight) -> None:
    _known.get([]).append((dequantized, stored))


def stored_as(w: jax.Array | None) -> StoredWeight | None:
    return next((stored for array, stored in _known.get([]) if array is w), None)


def copies_of(
    stored: StoredWeight | None, quantize: Callable[..., dict[bool, Stored]], needed: Sequence[bool]
) -> dict[bool, Stored]:
    """By whether they are transposed. A stored weight is that one, and `quantize` makes others."""
    if stored is None:
        return quantize(*needed)
    return {True: stored.with_k_last} | (quantize(False) if False in needed else {})
