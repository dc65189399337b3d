"""What the lowering decided for each product, and how `explain` collects it."""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.interpreters import mlir

from jax_nuvec.planning.planner import Constraints
from jax_nuvec.planning.problem import Problem
from jax_nuvec.primitives.epilogue import Epilogue
from jax_nuvec.runtime.device import Device

_MARKER = "nuvec_record_"
_records: ContextVar[list["Record"] | None] = ContextVar("records", default=None)


class Task(NamedTuple):
    """What the planner was asked, so that `autotune` can try other answers."""

    problem: Problem
    device: Device
    constraints: Constraints
    epilogue: Epilogue


@dataclass(frozen=True)
class Record:
    batch: int
    m: int
    n: int
    k: int | None
    """None for an element-wise function."""
    dtype: str
    result_dtype: str
    kernel: str = "xla"
    """ "wgmma", "mma", "direct", "outer", "elementwise", "row_sum", "quantize" or "cublaslt"."""
    method: str | None = None
    """ "native" (f16 and bf16), "tf32", "3xtf32", "3xf16" or "fma"; for FP8, the granularity."""
    reason: str | None = None
    """Why XLA runs the product; None if a kernel of ours does."""
    layout: str | None = None
    """Of a and b in memory: "n" as in a @ b, "t" if stored transposed."""
    tile: tuple[int, int, int] | None = None
    split_k: int = 1
    workspace_bytes: int = 0
    epilogue: tuple[str, ...] = ()
    """The primitives that the kernel applies to each sum."""
    notes: tuple[str, ...] = ()
    """Copies and other work around the kernel."""
    tuned: bool = False
    """Whether the plan is one that `autotune` stored."""
    microseconds: float | None = None
    """What `autotune` has just measured."""
    _task: Task | None = field(default=None, repr=False, compare=False)


def is_recording() -> bool:
    return _records.get() is not None


def emit_marker(ctx: mlir.LoweringRuleContext, record: Record, operands: Sequence[Any]) -> Any:
    """Stands in for the product, so that nothing is compiled."""
    records = _records.get()
    assert records is not None
    records.append(record)
    return jax.ffi.ffi_lowering(f"{_MARKER}{len(records) - 1}")(ctx, *operands)


def _markers(operation: Any, functions: dict[str, Any]) -> Iterator[int]:
    """JAX lowers a jitted function once however often it is called, so this follows the calls."""
    attributes = operation.attributes
    if "callee" in attributes:
        yield from _markers(functions[attributes["callee"].value], functions)
    elif "call_target_name" in attributes:
        target = attributes["call_target_name"].value
        if target.startswith(_MARKER):
            yield int(target.removeprefix(_MARKER))
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield from _markers(inner, functions)


def records_of(traced: jax.stages.Traced, platforms: tuple[str, ...] | None) -> list[Record]:
    records: list[Record] = []
    token = _records.set(records)
    try:
        module: Any = traced.lower(lowering_platforms=platforms).compiler_ir()
    finally:
        _records.reset(token)
    functions = {op.attributes["sym_name"].value: op for op in module.body}
    return [records[index] for index in _markers(functions["main"], functions)]
