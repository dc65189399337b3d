"""`QuantizedWeight`."""

import functools
import importlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_nuvec.api.arguments import PackedWeight
from jax_nuvec.api.quantized import checkpoints, rounding
from jax_nuvec.api.quantized.format import Format, require_version
from jax_nuvec.api.quantized.frozen import refuse_gradient
from jax_nuvec.api.quantized.placement import sharded_like_first, take_rows
from jax_nuvec.api.quantized.values import Values, from_values, to_values
from jax_nuvec.ops.base.settings import current_options
from jax_nuvec.ops.dequantize.primitive import dequantize
from jax_nuvec.ops.dequantize.reference import Dequantization


def public_product(name: str) -> Any:
    """Looked up when it is called, since the products import this module."""
    return getattr(importlib.import_module("jax_nuvec"), name)


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight(PackedWeight):
    """A frozen weight [..., K, N] in 4 or 8 bits, which the products decode as they read it.

    Make one with `quantize` or a `from_` method. It is a pytree, and stands for the weight in
    `x @ w`, `matmul`, `linear`, `gated_linear`, `fused_matmul`, `ragged_dot` and `experts`.
    """

    format: Format
    stored: tuple[jax.Array, ...]
    """The codes, the scales and any zero points."""
    order: jax.Array | None = None
    """With act-order, [..., K, 1]: for each stored row, the weight's row that it is."""

    # So that NumPy leaves `x @ w` to us.
    __array_ufunc__ = None

    @classmethod
    def quantize(
        cls,
        w: ArrayLike,
        format: str,
        group_size: int | Literal["auto"] | None = "auto",
        *,
        zero_points: bool = False,
        per_tensor: bool = False,
    ) -> Self:
        """Rounds to nearest. Values that share a scale with a NaN or an infinity become NaN.

        Args:
          w: [..., K, N], in bf16, f16 or f32.
          format: "int8" (by default per column), "int4" (groups of 128), "fp8" (128×128 blocks) or
            "mxfp4" (groups of 32).
          group_size: how many rows share a scale, or None for a scale per column.
          zero_points: fits integers to each group's range, and not to its largest magnitude.
          per_tensor: one scale for each matrix.
        """
        return cls(*rounding.quantize(w, format, group_size, zero_points, per_tensor))

    @classmethod
    def from_values(
        cls,
        values: ArrayLike,
        scales: ArrayLike,
        zero_points: ArrayLike | None = None,
        *,
        group_size: int | None = None,
    ) -> Self:
        """The weight `(values - zero_points) * scales`.

        Args:
          values: [..., K, N], in int8, int4, uint4, float8_e4m3fn or float4_e2m1fn.
          scales: a scalar or [..., groups along K, N or ceil(N / 128) or 1], in bf16, f16, f32 or
            float8_e8m0fnu.
          zero_points: integers that broadcast to the scales.
          group_size: needed if it is not 32, 64 or 128, which the shapes tell apart.
        """
        return cls(*from_values(values, scales, zero_points, group_size))

    @classmethod
    def from_gptq(
        cls,
        qweight: ArrayLike,
        scales: ArrayLike,
        qzeros: ArrayLike,
        g_idx: ArrayLike | None = None,
        *,
        checkpoint_format: str = "gptq",
        group_size: int | None = None,
    ) -> Self:
        """From a GPTQ layer's arrays, of 4 or 8 bits. An act-order checkpoint needs its `g_idx`.

        `checkpoint_format` is that of the checkpoint's configuration. "gptq", the older one, stores
        zero points less 1, and "gptq_v2" stores them as they are. The arrays do not tell which.
        """
        given = qweight, scales, qzeros, g_idx
        return cls(*checkpoints.from_gptq(*given, checkpoint_format, group_size))

    @classmethod
    def from_awq(
        cls,
        qweight: ArrayLike,
        scales: ArrayLike,
        qzeros: ArrayLike,
        *,
        group_size: int | None = None,
    ) -> Self:
        """From an AWQ layer's arrays, in the GEMM version."""
        return cls(*checkpoints.from_awq(qweight, scales, qzeros, group_size))

    @classmethod
    def from_mxfp4(cls, blocks: ArrayLike, scales: ArrayLike) -> Self:
        """From uint8 blocks [..., N, K / 32, 16] and scales [..., N, K / 32], as in gpt-oss."""
        return cls(*checkpoints.from_mxfp4(blocks, scales))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        """Undoes `to_arrays`. It takes what `np.load` gives."""
        name = "QuantizedWeight.from_arrays"
        if "format" not in arrays:
            raise ValueError(f"{name}: 'format' is missing from {list(arrays)}")
        format = Format.from_json(np.asarray(arrays["format"]).tobytes())
        if missing := [x for x in format.names if x not in arrays]:
            raise ValueError(f"{name}: {missing} are missing from {list(arrays)}")
        leaves = [arrays[x] for x in format.names]
        format.shape_of(leaves)
        return cls.tree_unflatten(format, list(map(jnp.asarray, leaves)))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The leaves, and the format as the bytes of JSON, for `np.savez` or safetensors."""
        arrays = dict(zip(self.format.names, map(np.asarray, self._checked()), strict=True))
        return {"format": np.frombuffer(self.format.to_json().encode(), np.uint8), **arrays}

    def to_values(self) -> Values:
        """The values, the scales, and the zero points as int8 or None.

        With act-order a group's rows are scattered, so there is a scale for each row.
        """
        unpack = functools.partial(to_values, self.format, *self.shape[-2:])
        return jax.tree.map(self._in_order, sharded_like_first(unpack, *self.stored))

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        """The weight as floats, by default in `self.dtype`."""
        dtype = jax.dtypes.canonicalize_dtype(self.dtype if dtype is None else dtype)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"QuantizedWeight.dequantize: dtype must be a float; got {dtype}")
        notes = ["act-order: XLA gathers the rows, so no product decodes them"]
        return self._in_order(self._as_stored(dtype, *notes * self.format.has_order))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.format.shape_of(self._leaves)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """That of the array it was quantised from, or else of its scales, or bf16 for e8m0's."""
        return self.format.dtype

    @property
    def group_size(self) -> int | None:
        """Of the scales that `to_values` gives. None if they span K."""
        return None if self.format.spans_k else self.format.packing.group_size

    @property
    def nbytes(self) -> int:
        """Of the leaves, with their padding and repeated scales."""
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in self._checked())

    def __repr__(self) -> str:
        try:
            shape = list(self.shape)
        except ValueError:  # A tree of shardings, say.
            return f"QuantizedWeight({self.format.packing}, leaves={self._leaves})"
        codes, rows = self.format.packing.codes, self.group_size or "K"
        facts = [f"{self.dtype}{shape}", codes, f"{rows}×{self.format.columns_per_scale or 'N'}"]
        facts += ["zero points"] * self.format.packing.has_zero_points
        return f"QuantizedWeight({', '.join(facts + ['act-order'] * self.format.has_order)})"

    def __getitem__(self, index: Any) -> Self:
        """Along leading axes."""
        parts, leading = index if isinstance(index, tuple) else (index,), self.shape[:-2]
        taken = [x for x in parts if x is not None]
        is_mask = any(getattr(x, "dtype", type(x)) in (bool, np.dtype(bool)) for x in taken)
        if len(taken) > len(leading) or is_mask or any(x is ... for x in taken):
            raise IndexError(
                f"{self!r} takes integers, arrays of them and slices, along its {len(leading)}"
                f" leading axes; got {index!r}. For K or N, index to_values() or dequantize()."
            )
        for x, size in zip(taken, leading, strict=False):
            if isinstance(x, int | np.integer) and not -size <= x < size:
                raise IndexError(f"index {x} is out of bounds for an axis of size {size}")
        return jax.tree.map(lambda x: jnp.asarray(x)[index], self)

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(self.shape[0]))

    def __rmatmul__(self, x: ArrayLike) -> jax.Array:
        return public_product("matmul")(x, self)

    def __matmul__(self, x: Any) -> NoReturn:
        raise self.refusal("w @ x", "w")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        refusal = self.refusal("asarray", "its argument")
        raise TypeError(f"{refusal} To save it, use np.savez(file, **w.to_arrays()).")

    def __reduce__(self) -> tuple[Any, ...]:
        """The format goes as text, so that its version is read before anything else."""
        return self._unpickle, (self.format.to_json(), self._leaves)

    @classmethod
    def _unpickle(cls, format: str, leaves: Sequence[Any]) -> Self:
        return cls.tree_unflatten(Format.from_json(format), leaves)

    def tree_flatten(self) -> tuple[Sequence[Any], Format]:
        # Equinox leaves None for what it does not differentiate.
        if self.stored[0] is not None:
            refuse_gradient()
        return self._leaves, self.format

    def tree_flatten_with_keys(self) -> tuple[Sequence[Any], Format]:
        keys = map(jax.tree_util.DictKey, self.format.names)
        return list(zip(keys, self._leaves, strict=True)), self.format

    @classmethod
    def tree_unflatten(cls, format: Format, leaves: Sequence[Any]) -> Self:
        """JAX passes any objects as leaves, so they are checked only when they are used."""
        require_version(format.version)
        if format.has_order:
            return cls(format, tuple(leaves[:-1]), leaves[-1])
        return cls(format, tuple(leaves))

    @property
    def _leaves(self) -> tuple[Any, ...]:
        return (*self.stored, self.order) if self.format.has_order else self.stored

    def _checked(self) -> tuple[Any, ...]:
        self.format.shape_of(self._leaves)
        return self._leaves

    def _as_stored(self, dtype: DTypeLike, *notes: str) -> jax.Array:
        """Dequantised, with the rows in their stored order."""
        how = Dequantization(*self.format[:2], np.dtype(dtype), current_options().noting(*notes))
        return dequantize(how, *map(jnp.asarray, self._checked()[: len(self.stored)]))

    def _in_order(self, rows: jax.Array) -> jax.Array:
        return rows if self.order is None else take_rows(rows, self.order, inverse=True)


jax.export.register_pytree_node_serialization(
    QuantizedWeight,
    serialized_name="jax_nuvec.QuantizedWeight",
    serialize_auxdata=lambda format: format.to_json().encode(),
    deserialize_auxdata=Format.from_json,
)
