"""How a quantised weight is stored: version 1 of the layout in docs/quantized.md."""

from typing import NamedTuple

BLOCK_DEPTH = 128
"""A column's codes lie together for this much of K, to a multiple of which K is padded."""
COLUMN_GRANULE = 16
"""N is padded to a multiple, so that rows of scales are whole 16-byte pieces."""
CODE_BITS = {"int4": 4, "e2m1": 4, "int8": 8, "e4m3": 8}
SCALE_BYTES = {"e8m0": 1, "f16": 2, "bf16": 2, "f32": 4}


class Packing(NamedTuple):
    """A value is (code - zero point) × scale. Each group of a column has its own two."""

    codes: str
    group_size: int
    """32, 64 or 128. A scale that spans K is repeated for each block."""
    scale_dtype: str
    has_zero_points: bool

    @property
    def column_bytes(self) -> int:
        """Of one block's codes."""
        return BLOCK_DEPTH * CODE_BITS[self.codes] // 8

    @property
    def groups(self) -> int:
        """In a block."""
        return BLOCK_DEPTH // self.group_size

    @property
    def scale_bytes(self) -> int:
        """Of one column's block, with its zero points."""
        return self.groups * (SCALE_BYTES[self.scale_dtype] + self.has_zero_points)

    @property
    def value_bytes(self) -> float:
        return (self.column_bytes + self.scale_bytes) / BLOCK_DEPTH

    def __str__(self) -> str:
        return f"{self.codes}/{self.group_size}"
