"""The static part of a quantised weight, and the stored arrays that it calls for."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from jax_nuvec.gemm.packing import BLOCK_DEPTH, CODE_BITS, COLUMN_GRANULE, SCALE_BYTES, Packing

VERSION = 1
GROUP_SIZES = 32, 64, 128
BLOCK_COLUMNS = 128
DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(jnp.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}


def require_version(version: Any) -> None:
    if version != VERSION:
        raise ValueError(
            f"this QuantizedWeight has version {version!r} of the packed layout, and this jax_nuvec"
            f" reads version {VERSION}. A newer layout needs a newer jax_nuvec."
        )


class Format(NamedTuple):
    """`scan`, `vmap` and `shard_map` may slice the arrays, along any axis that is not padded."""

    packing: Packing
    padding: tuple[int, int]
    """Of K and of N."""
    dtype: np.dtype
    spans_k: bool = False
    """Whether every row of the stored scales repeats the first."""
    columns_per_scale: int | None = 1
    """How many stored columns repeat one scale: 1, 128, or None for all."""
    is_unsigned: bool = False
    """Whether int4 codes were given as uint4."""
    has_order: bool = False
    version: int = VERSION
    uncut: tuple[int | None, int | None] = None, None
    """K and N if they are padded, since every slice of such an axis would drop the padding."""

    @property
    def names(self) -> tuple[str, ...]:
        """Of the leaves. Bits do not show their type, so a checkpoint's keys must."""
        names = [f"codes_{self.packing.codes}", f"scales_{self.packing.scale_dtype}"]
        names += ["zero_points"] * self.packing.has_zero_points + ["order"] * self.has_order
        return tuple(f"v{self.version}_{name}" for name in names)

    def to_json(self) -> str:
        own = self._asdict() | {"packing": self.packing._asdict(), "dtype": self.dtype.name}
        return json.dumps(own)

    @classmethod
    def from_json(cls, text: str | bytes | bytearray) -> Self:
        complaint = f"{text!r} is not the format of a QuantizedWeight"
        try:
            fields = json.loads(text)
            version = fields["version"]
        except (KeyError, TypeError, ValueError):
            raise ValueError(complaint) from None
        require_version(version)
        try:
            packing, (of_k, of_n) = Packing(**fields["packing"]), fields["padding"]
            parts = {"packing": packing, "padding": (of_k, of_n), "dtype": DTYPES[fields["dtype"]]}
            whole_k, whole_n = fields.setdefault("uncut", (None, None))
            format = cls(**fields | parts | {"uncut": (whole_k, whole_n)})
            is_known = format._is_known() and fields.keys() == set(cls._fields)
        except (KeyError, TypeError, ValueError):
            is_known = False
        if not is_known:
            raise ValueError(complaint)
        return format

    def _is_known(self) -> bool:
        codes, group_size, scale_dtype, has_zero_points = self.packing
        return (
            codes in (("int4", "int8") if has_zero_points else CODE_BITS)
            and group_size in GROUP_SIZES
            and scale_dtype in SCALE_BYTES
            and self.padding[0] in range(BLOCK_DEPTH)
            and self.padding[1] in range(COLUMN_GRANULE)
            and self.columns_per_scale in (1, BLOCK_COLUMNS, None)
        )

    def shape_of(self, leaves: Sequence[Any]) -> tuple[int, ...]:
        """The weight's. Raises unless the leaves fit."""
        require_version(self.version)
        found = [(getattr(x, "dtype", None), tuple(getattr(x, "shape", ()))) for x in leaves]
        if len(found[0][1]) >= 2:
            (*leading, blocks, width), packing = found[0][1], self.packing
            n = width // packing.column_bytes
            shape = *leading, blocks * BLOCK_DEPTH - self.padding[0], n - self.padding[1]
            of_groups = *leading, blocks * packing.groups, n
            wanted = [("uint8", (*leading, blocks, n * packing.column_bytes))]
            wanted += [(f"uint{8 * SCALE_BYTES[packing.scale_dtype]}", of_groups)]
            wanted += [("uint8", of_groups)] * packing.has_zero_points
            wanted += [("int32", (*shape[:-1], 1))] * self.has_order
            is_whole = all(x in (None, y) for x, y in zip(self.uncut, shape[-2:], strict=True))
            if found == wanted and is_whole and min(shape) >= 0:
                return shape
        listed = ", ".join(
            f"{name} is {type(x).__name__ if dtype is None else f'{dtype}{list(shape)}'}"
            for name, x, (dtype, shape) in zip(self.names, leaves, found, strict=False)
        )
        raise ValueError(
            f"a QuantizedWeight's leaves do not fit its format, {self.packing}: {listed}. They must"
            f" keep their dtypes, and may be cut only along leading axes, along K at multiples of"
            f" {BLOCK_DEPTH}, or along N, and never along a padded axis. K is padded to a"
            f" multiple of {BLOCK_DEPTH}, and N to one of {COLUMN_GRANULE}."
        )
