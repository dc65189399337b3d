"""Which values share a scale, and how the shapes of values and scales tell that."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_nuvec.api.quantized.format import BLOCK_COLUMNS, GROUP_SIZES
from jax_nuvec.gemm.packing import BLOCK_DEPTH

SMALLEST_GROUP = GROUP_SIZES[0]


def count(size: int, run: int | None) -> int:
    return 1 if run is None else -(-size // run)


def repeat(x: jax.Array, run: int | None, size: int, axis: int) -> jax.Array:
    whole = jnp.repeat(x, size if run is None else run, axis)
    return jax.lax.slice_in_dim(whole, 0, size, axis=axis)


class Tile(NamedTuple):
    """The values that share a scale. None is the whole axis."""

    rows: int | None
    columns: int | None

    def spread(self, scales: jax.Array, k: int, n: int) -> jax.Array:
        return repeat(repeat(scales, self.rows, k, -2), self.columns, n, -1)


def checked_group_size(function: str, size: Any) -> int:
    if not isinstance(size, numbers.Integral) or int(size) <= 0 or int(size) % SMALLEST_GROUP:
        raise ValueError(
            f"{function}: group_size must be 32, 64, 128, another multiple of 32, or None;"
            f" got {size!r}"
        )
    return int(size)


def rows_per_scale(function: str, k: int, groups: int, group_size: Any) -> int | None:
    """At most one of the usual sizes gives several groups their count, with any short last one."""
    if groups == k > 1:
        raise ValueError(
            f"{function}: a scale for each row is not accepted, only one for each group of 32, 64,"
            " 128 or another multiple of 32. An act-order weight comes from from_gptq with its"
            " g_idx, or from from_arrays."
        )
    if group_size is not None:
        size = checked_group_size(function, group_size)
        if count(k, size) != groups:
            raise ValueError(
                f"{function}: K = {k} makes {count(k, size)} groups of {size}, and the scales have"
                f" {groups}"
            )
        return size
    if groups == 1:
        return None
    for size in GROUP_SIZES:
        if count(k, size) == groups:
            return size
    if k and groups and k % (groups * SMALLEST_GROUP) == 0:
        return k // groups
    raise ValueError(
        f"{function}: the scales have {groups} groups for K = {k}. Accepted are one group, and"
        " groups of 32, 64 or 128. Another multiple of 32 needs equal groups, or group_size."
    )


def tile_of(function: str, shape: tuple[int, ...], scales: tuple[int, ...], size: Any) -> Tile:
    """From the last two axes of the values and of the scales, and any stated group size."""
    (k, n), (groups, across) = shape[-2:], scales[-2:]
    if across == n:
        return Tile(rows_per_scale(function, k, groups, size), 1)
    if across == 1:
        rows = rows_per_scale(function, k, groups, size)
        return Tile(rows, BLOCK_COLUMNS if rows and n <= BLOCK_COLUMNS else None)
    if across != count(n, BLOCK_COLUMNS):
        raise ValueError(
            f"{function}: the scales have {across} columns for N = {n}. Accepted are N,"
            f" ceil(N / {BLOCK_COLUMNS}) = {count(n, BLOCK_COLUMNS)} and 1."
        )
    if size is None and groups == count(k, BLOCK_DEPTH):
        size = BLOCK_DEPTH  # Square blocks, even if there is one row of them.
    return Tile(rows_per_scale(function, k, groups, size), BLOCK_COLUMNS)
