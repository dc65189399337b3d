"""`explain`: what runs each product of a function."""

import io
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_nuvec.primitives.records import Record, records_of
from jax_nuvec.settings import current_options
from jax_nuvec.wrapping import require_function, split_arrays

_HEADINGS = "batch", "M×N×K", "dtype", "layout", "kernel", "method", "tile", "notes"


def _cells(record: Record) -> tuple[str, ...]:
    dtype = record.dtype
    if record.result_dtype != dtype:
        dtype += f" → {record.result_dtype}"
    notes = [f"fuses {' '.join(record.epilogue)}"] if record.epilogue else []
    notes += record.notes
    if record.split_k > 1:
        notes.append(f"K in {record.split_k} parts")
    if record.workspace_bytes:
        megabytes = record.workspace_bytes / 1e6
        notes.append(f"{megabytes:{',.0f' if megabytes >= 10 else '.2g'}} MB of workspace")
    if record.tuned:
        notes.append(
            "tuned" if record.microseconds is None else f"tuned: {record.microseconds:.1f} µs"
        )
    return (
        str(record.batch),
        f"{record.m}×{record.n}" + ("" if record.k is None else f"×{record.k}"),
        dtype,
        record.layout or "",
        record.kernel,
        record.method or "",
        "×".join(map(str, record.tile or ())),
        record.reason or ", ".join(notes),
    )


class Report(tuple[Record, ...]):
    """A record for each product, in program order. Prints as a table."""

    def __repr__(self) -> str:
        from rich import box, console, table

        grid = table.Table(*_HEADINGS, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for record in self:
            grid.add_row(*_cells(record))
        text = io.StringIO()
        plain = {"markup": False, "emoji": False, "highlight": False, "force_jupyter": False}
        console.Console(file=text, width=200, color_system=None, **plain).print(grid)  # type: ignore[arg-type]
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def explain(fn: Callable[..., Any]) -> Callable[..., Report]:
    """Returns a function that takes `fn`'s arguments and reports on its products, running none.

    Arrays and `jax.ShapeDtypeStruct`s are traced; any other argument is passed as it is. Under
    `options(target=...)` the report is for that card, with or without a GPU.
    """
    require_function(fn, "autotune(fn)(*args) or explain(fn)(*args)")

    def report(*args: Any, **kwargs: Any) -> Report:
        arrays, rebuild = split_arrays(
            (args, kwargs), (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
        )

        def call(traced: list[jax.Array]) -> list[Any]:
            args, kwargs = rebuild(traced)
            # What `fn` leaves in its arguments counts as a result, as in a step of Flax NNX.
            results = jax.tree.leaves((fn(*args, **kwargs), args, kwargs))
            return [leaf for leaf in results if isinstance(leaf, jax.Array)]

        platforms = ("cuda",) if current_options().target else None
        return Report(records_of(jax.jit(call).trace(arrays), platforms))

    return report
