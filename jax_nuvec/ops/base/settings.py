"""`options` and the environment variables."""

import contextlib
import numbers
import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any

import jax

from jax_nuvec.gemm.planner import Constraints
from jax_nuvec.gemm.tiling import Tile
from jax_nuvec.runtime.device import TARGETS

TILES_VARIABLE = "NUVEC_CUDA_GEMM_TILES"
TF32_VARIABLE = "NUVEC_CUDA_TF32"

# Pairs of an option's name and value. As a user context, they are part of jit's cache key.
_overrides = jax.make_user_context(default_value=())


@dataclass(frozen=True)
class Options:
    tile: Tile | None = None
    split_k: int | None = None
    batch_invariant: bool = False
    strict: bool = False
    target: str | None = None
    max_workspace_bytes: int | None = None
    sms: int | None = None
    notes: tuple[str, ...] = ()
    """For `explain`: what else was asked of this work, and why it is not done."""
    is_held: bool = False
    """Whether a transposition may skip this FP8 step, since `accelerate` transposes a twin."""

    def noting(self, *notes: str) -> "Options":
        return replace(self, notes=tuple(dict.fromkeys(self.notes + notes)))

    @property
    def insists_on_kernel(self) -> bool:
        """A caller who sets these wants our kernel, fast or not."""
        return bool(self.strict or self.batch_invariant or self.tile or self.split_k)

    @property
    def constraints(self) -> Constraints:
        return Constraints(self.tile, self.split_k, self.batch_invariant, self.max_workspace_bytes)


def _checked_tile(sizes: Any, complaint: str) -> Tile:
    try:
        tile = Tile(*map(operator.index, sizes))
    except TypeError:
        raise ValueError(complaint) from None
    if min(tile) < 1:
        raise ValueError(complaint)
    return tile


def _tile_from_environment() -> Tile | None:
    if not (text := os.environ.get(TILES_VARIABLE, "").strip()):
        return None
    complaint = f"{TILES_VARIABLE} must be three positive integers, as in 64,64,32; got {text!r}"
    sizes = [int(size) if size.strip().isdecimal() else None for size in text.split(",")]
    return _checked_tile(sizes, complaint)


def tf32_by_default() -> bool:
    text = os.environ.get(TF32_VARIABLE, "").strip()
    if text not in ("", "0", "1"):
        raise ValueError(f"{TF32_VARIABLE} must be 0 or 1; got {text!r}")
    return text == "1"


def current_options() -> Options:
    return Options(**{"tile": _tile_from_environment(), **dict(_overrides.value)})


def _checked_count(name: str, value: Any, *, may_be_zero: bool) -> int:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or value < (0 if may_be_zero else 1):
        kind = "non-negative" if may_be_zero else "positive"
        raise ValueError(f"{name} must be a {kind} integer or None; got {value!r}")
    return int(value)


def _checked(name: str, value: Any) -> Any:
    if name == "tile" and value is not None:
        complaint = f"tile must be three positive integers (bm, bn, bk) or None; got {value!r}"
        return _checked_tile(value, complaint)
    if name == "target" and value not in (None, *TARGETS):
        raise ValueError(f"target must be one of {', '.join(TARGETS)} or None; got {value!r}")
    if name in ("split_k", "sms", "max_workspace_bytes") and value is not None:
        return _checked_count(name, value, may_be_zero=name == "max_workspace_bytes")
    if name in ("batch_invariant", "strict") and not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False; got {value!r}")
    return value


@contextlib.contextmanager
def options(
    *,
    tile: Sequence[int] | EllipsisType | None = ...,
    split_k: int | EllipsisType | None = ...,
    batch_invariant: bool | EllipsisType = ...,
    strict: bool | EllipsisType = ...,
    target: str | EllipsisType | None = ...,
    max_workspace_bytes: int | EllipsisType | None = ...,
    sms: int | EllipsisType | None = ...,
) -> Iterator[None]:
    """Sets options for the products traced inside the block. Those left out keep their values.

    Args:
      tile: forces the tensor-core kernel's (bm, bn, bk), for measuring. Gradients are not bound.
      split_k: forces K into this many parts, or as many as it has steps, in the same way.
      batch_invariant: makes a row's bits independent of the other rows and of their number.
      strict: turns a fall-back to XLA on a GPU into an error.
      target: plans for another card, such as "sm_90", in place of the attached one.
      max_workspace_bytes: bounds each call's workspace. None is a sixteenth of the card's memory.
      sms: how many SMs a persistent kernel may take, which leaves the others to collectives.
    """
    given = {
        "tile": tile,
        "split_k": split_k,
        "batch_invariant": batch_invariant,
        "strict": strict,
        "target": target,
        "max_workspace_bytes": max_workspace_bytes,
        "sms": sms,
    }
    changes = {name: _checked(name, value) for name, value in given.items() if value is not ...}
    with _overrides(tuple(sorted({**dict(_overrides.value), **changes}.items()))):
        yield
