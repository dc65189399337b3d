"""What `explain` returns, and its table for a terminal and a notebook."""

import html
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from jax_nuvec.ops.base.records import Record, megabytes

_WIDTH = 100
_HEADINGS = "calls", "batch", "M×N×K", "dtype", "layout", "kernel", "method", "tile", "FLOPs"
_MOST_SOURCES = 2


class _Row(NamedTuple):
    cells: tuple[str, ...]
    remarks: list[str]


def _total(counts: Iterable[int]) -> int:
    """A symbolic size has no count."""
    return sum(x for x in counts if isinstance(x, int))


def _flops(records: Iterable[Record]) -> int:
    whole = ((2 * x.repeats * x._shards * x.batch * x.m * x.n * (x.k or 0), x) for x in records)
    return sum(round(_total([flops]) * x._share) for flops, x in whole)


def _cost(records: Sequence[Record]) -> tuple[int, int]:
    """Work without a K follows the products, by its number of elements."""
    return _flops(records), _total(x.repeats * x.batch * x.m * x.n for x in records)


def _percent(part: int, whole: int) -> str:
    """0% and 100% are exact."""
    if part in (0, whole):
        return "100%" if part else "0%"
    share = 100 * part / whole
    return "<0.1%" if share < 0.1 else ">99.9%" if share > 99.9 else f"{share:.1f}%"


def _notes(record: Record) -> list[str]:
    notes = [f"fuses {' '.join(record.epilogue)}"] if record.epilogue else []
    notes += record.notes
    if record.split_k > 1:
        notes.append(f"K in {record.split_k} parts")
    if record.workspace_bytes:
        notes.append(f"{megabytes(record.workspace_bytes)} of workspace")
    if record.tuned:
        notes.append(
            "tuned" if record.microseconds is None else f"tuned: {record.microseconds:.1f} µs"
        )
    return notes


def _sources(records: Sequence[Record]) -> str:
    names = list(dict.fromkeys(PurePath(x.source).name for x in records if x.source))
    more = f" and {len(names) - _MOST_SOURCES} more" if len(names) > _MOST_SOURCES else ""
    return f"at {', '.join(names[:_MOST_SOURCES])}{more}" if names else ""


def _row(records: Sequence[Record], total_flops: int) -> _Row:
    """Of equal records."""
    record = records[0]
    dtypes = dict.fromkeys([record.dtype, record.result_dtype])
    cells = (
        str(sum(x.repeats for x in records)),
        str(record.batch),
        f"{record.m}×{record.n}" + ("" if record.k is None else f"×{record.k}"),
        "→".join(dtypes).replace("float8_", "").replace(" and ", "×"),
        record.layout or "",
        record.kernel,
        (record.method or "").replace(" and ", "/"),
        "×".join(map(str, record.tile or ())),
        _percent(flops, total_flops) if (flops := _flops(records)) else "",
    )
    return _Row(cells, list(filter(None, [record.reason, *_notes(record), _sources(records)])))


def _packed(remarks: Sequence[str], indent: str) -> list[str]:
    """Breaks lines between remarks where it can, so that each can be searched for."""
    lines: list[str] = []
    for remark in remarks:
        if lines and len(joined := f"{lines[-1]}; {remark}") <= _WIDTH:
            lines[-1] = joined
        else:
            lines += textwrap.wrap(remark, _WIDTH, initial_indent=indent, subsequent_indent=indent)
    return lines


class Report(tuple[Record, ...]):
    """A record for each product, in program order. Its table merges equal ones."""

    def _rows(self) -> list[_Row]:
        equals: dict[Record, list[Record]] = {}
        for record in self:
            equals.setdefault(record, []).append(record)
        total = _flops(self)
        return [_row(x, total) for x in sorted(equals.values(), key=_cost, reverse=True)]

    def _summary(self) -> str:
        if not (total := _flops(self)):
            return "There are no FLOPs to count."
        ours = _flops(x for x in self if x.kernel != "xla")
        return f"jax_nuvec takes {_percent(ours, total)} of {total:.3g} FLOPs."

    def __repr__(self) -> str:
        rows = [_Row(_HEADINGS, []), *self._rows()]
        widths = [max(map(len, column)) for column in zip(*(x.cells for x in rows), strict=True)]
        gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= _WIDTH else " "
        lines = []
        for cells, remarks in rows:
            line = gap.join(map(str.ljust, cells, widths)).rstrip()
            lines += textwrap.wrap(line, _WIDTH, subsequent_indent="    ")
            lines += _packed(remarks, " " * (widths[0] + len(gap)))
        lines.insert(1, "─" * max(map(len, lines)))
        return "\n".join([*lines, self._summary()])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Iterable[str]) -> str:
            items = (f'<{tag} style="text-align:left">{html.escape(x)}</{tag}>' for x in cells)
            return f"<tr>{''.join(items)}</tr>"

        body = "".join(row("td", [*cells, "; ".join(remarks)]) for cells, remarks in self._rows())
        head = row("th", [*_HEADINGS, "notes"])
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table><p>{self._summary()}</p>"
