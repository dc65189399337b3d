"""Turns recorded lines into tables, for the terminal or as Markdown."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from benchmarks.lines import Line, by_suite

MODELS_SUITE, LOSS_SUITE = "models", "fp8-loss"
SCIENCE_SUITE, TRANSFORMERS_SUITE, QUANTIZED_SUITE = "science", "transformers", "quantized"
LINALG_SUITE = "linalg"
WAYS = {
    "xla-plain": "XLA",
    "ours": "accelerate",
    "ours-outside": "accelerate, grad outside",
    "ours-direct": "direct calls",
    "ours-loss": "with linear_cross_entropy",
    "ours-tensor": "FP8, tensor",
    "ours-block": "FP8, block",
}
_TEXT_HEADINGS = (
    *("case", "plan", "method", "fastest", "constant", "constants"),
    *("suite", "targets", "aim", "way", "weights", "product", "load", "dtype"),
)


class Table(NamedTuple):
    title: str
    rows: list[dict[str, str]]
    notes: list[str]

    @property
    def headings(self) -> list[str]:
        """Without the columns that no row fills."""
        named = dict.fromkeys(heading for row in self.rows for heading in row)
        return [heading for heading in named if any(row.get(heading) for row in self.rows)]

    @property
    def cells(self) -> list[list[str]]:
        headings = self.headings
        return [[row.get(heading, "") for heading in headings] for row in self.rows]


def failures(line: Line) -> Iterator[str]:
    for name, findings in {"the case": line, **line["contenders"]}.items():
        for kind in "failure", "breach":
            if kind in findings:
                yield f"FAILED {line['case']}, {name}: {' '.join(findings[kind].split())}"


def _fastest(line: Line, prefix: str) -> tuple[str, dict[str, Any]]:
    timed = [
        (name, findings)
        for name, findings in line["contenders"].items()
        if name.startswith(prefix) and "ms" in findings
    ]
    return min(timed, key=lambda pair: pair[1]["ms"], default=("", {}))


def _rivals(line: Line, name: str) -> dict[str, dict[str, Any]]:
    """Whom a variant of ours is compared with."""
    rivals = {"JAX": _fastest(line, "xla")[1], "cuBLAS": _fastest(line, "cublas")[1]}
    rivals["bf16"] = _fastest(line, "xla-bf16")[1]
    return rivals | {"ours": {} if name == "ours" else line["contenders"]["ours"]}


def runs_through_lax(line: Line, name: str = "ours") -> bool:
    """Whether XLA ran all of our products, so that a ratio to JAX would be noise."""
    if line["suite"] in (MODELS_SUITE, TRANSFORMERS_SUITE):
        # Where there are kernels, a model that takes none still shows what `accelerate` costs.
        return not line.get("has_kernels", True)
    own = line["contenders"].get(name, {})
    return all(plan.get("kernel") == "xla" for plan in (own, *own.get("later_plans", ())))


def ratios_of(line: Line, name: str = "ours") -> dict[str, float]:
    """Each rival's time over the variant's."""
    own, rivals = line["contenders"].get(name, {}), _rivals(line, name)
    if runs_through_lax(line, name):
        rivals = {"cuBLAS": rivals["cuBLAS"]}
    timed = {rival: its["ms"] for rival, its in rivals.items() if "ms" in its and "ms" in own}
    return {rival: ms / own["ms"] for rival, ms in timed.items()}


def _cell(findings: dict[str, Any], key: str, show: Callable[[Any], str]) -> str:
    return show(findings[key]) if key in findings else ""


def _microseconds(findings: dict[str, Any]) -> str:
    return _cell(findings, "ms", lambda ms: f"{ms * 1e3:.1f}")


def _error(findings: dict[str, Any], kind: str = "frobenius") -> str:
    if findings.get("errors", {}).get("misplaced"):
        return "misplaced inf or NaN"
    return _cell(findings, "errors", lambda errors: f"{errors[kind]:.1e}")


def _plan(findings: dict[str, Any]) -> str:
    tile = "x".join(map(str, findings.get("tile") or ()))
    split = f"/{findings['split_k']}" if findings.get("split_k", 1) > 1 else ""
    method = None if findings.get("method") == "native" else findings.get("method")
    return " ".join(filter(None, (findings.get("kernel"), method, tile + split)))


def _plans(findings: dict[str, Any]) -> str:
    return " + ".join(dict.fromkeys(map(_plan, (findings, *findings.get("later_plans", ())))))


def _speed_row(line: Line, name: str) -> dict[str, str]:
    own, rivals, ratios = line["contenders"][name], _rivals(line, name), ratios_of(line, name)
    is_memory = line["is_bound_by_memory"]
    row = {
        "case": line["case"] + ("" if name == "ours" else f", {name.removeprefix('ours-')}"),
        "plan": _plans(own),
        "µs": _microseconds(own),
        "spread": _cell(own, "spread", "{:.0%}".format),
        "TFLOP/s": "" if is_memory else _cell(own, "tflop_per_s", "{:.1f}".format),
        "GB/s": _cell(own, "gb_per_s", "{:.0f}".format) if is_memory else "",
        "error": _error(own),
        "× ours": _cell(ratios, "ours", "{:.2f}".format),
    }
    for rival in "JAX", "cuBLAS", "bf16":
        row[f"{rival} µs"] = _microseconds(rivals[rival])
        row[f"× {rival}"] = _cell(ratios, rival, "{:.2f}".format)
        # In the other dtypes, rounding gives everyone much the same error.
        is_true_f32 = line["dtype"] in ("f32", "3xtf32")
        row[f"{rival} error"] = _error(rivals[rival]) if is_true_f32 else ""
        if rival == "JAX":
            row["fastest"] = _fastest(line, "xla")[0].removeprefix("xla-").replace("plain", "")
    return row


def _ours(lines: Sequence[Line]) -> list[tuple[Line, str]]:
    return [(line, name) for line in lines for name in line["contenders"] if name[:4] == "ours"]


def _summaries(lines: Sequence[Line]) -> Iterator[str]:
    ratios: dict[tuple[str, str], list[tuple[float, str]]] = {}
    for line, name in _ours(lines):
        for rival, ratio in ratios_of(line, name).items():
            ratios.setdefault((name, rival), []).append((ratio, line["case"]))
    for (name, rival), rows in ratios.items():
        if len({case for _, case in rows}) > 1:
            mean, (worst, case) = statistics.geometric_mean(r for r, _ in rows), min(rows)
            yield f"{name}: {mean:.2f}× {rival} in geometric mean; worst {worst:.2f}× ({case})."


def _accuracy_tables(suite: str, lines: Sequence[Line]) -> Iterator[Table]:
    kinds = {"frobenius": "relative Frobenius error", "worst": "worst element over abs(a) @ abs(b)"}
    for kind, title in kinds.items():
        rows = [
            {"case": line["case"], "method": line["contenders"]["ours"].get("method") or ""}
            | {name: _error(findings, kind) for name, findings in line["contenders"].items()}
            for line in lines
        ]
        yield Table(f"{suite}: {title}", rows, [])


def model_ratio(line: Line) -> float | None:
    """The plain model's time over the accelerated one's."""
    plain, ours = (line["contenders"][name].get("ms") for name in ("plain", "accelerated"))
    return None if runs_through_lax(line) else plain and ours and plain / ours


def _model_row(line: Line) -> dict[str, str]:
    plain, ours = (line["contenders"][name] for name in ("plain", "accelerated"))
    row = {"case": line["case"]}
    for name, findings in ("plain", plain), ("ours", ours):
        row[f"{name} ms"] = _cell(findings, "ms", "{:.3f}".format)
        row[f"{name} spread"] = _cell(findings, "spread", "{:.0%}".format)
    row["× plain"] = f"{ratio:.2f}" if (ratio := model_ratio(line)) else ""
    for name, findings in ("plain", plain), ("ours", ours):
        row[f"{name} compile s"] = _cell(findings, "compile_s", "{:.1f}".format)
    for fate in "taken", "left":
        row[fate] = _cell(line.get("products", {}), fate, str)
    for kind in "outputs", "gradients":
        row[f"{kind} differ"] = _cell(line["differences"], kind, "{:.1e}".format)
    return row


def _models_table(lines: Sequence[Line]) -> Table:
    notes = [
        f"{line['case']} leaves products to XLA, since {'; '.join(line['reasons'])}."
        for line in lines
        if line.get("reasons")
    ]
    return Table(MODELS_SUITE, list(map(_model_row, lines)), notes)


def _science_row(line: Line) -> dict[str, str]:
    ours, xla = (line["contenders"][name] for name in ("ours", "xla-plain"))
    return {
        "case": line["case"],
        "plan": _plans(ours),
        "µs": _microseconds(ours),
        "spread": _cell(ours, "spread", "{:.0%}".format),
        "error": _error(ours),
        "XLA µs": _microseconds(xla),
        "× XLA": _cell(ratios_of(line), "JAX", "{:.2f}".format),
        "XLA error": _error(xla),
        # Older lines hold it beside the contenders.
        "results differ": _cell(line | ours, "difference", "{:.1e}".format),
    }


def _way_row(line: Line, name: str) -> dict[str, str]:
    own = line["contenders"][name]
    kernels = [plan["kernel"] for plan in (own, *own.get("later_plans", ())) if "kernel" in plan]
    left, temporary = kernels.count("xla"), own.get("temporary_bytes")
    ratios = {} if name == "xla-plain" else ratios_of(line, name)
    return {
        "case": line["case"],
        "way": WAYS[name],
        "ms": _cell(own, "ms", "{:.3f}".format),
        "spread": _cell(own, "spread", "{:.0%}".format),
        "× XLA": _cell(ratios, "JAX", "{:.2f}".format),
        "temporary MB": "" if temporary is None else f"{temporary / 1e6:.0f}",
        "taken": str(len(kernels) - left) if kernels else "",
        "left": str(left) if kernels else "",
        "results differ": _cell(own, "difference", "{:.1e}".format),
    }


def _quantized_rows(line: Line) -> Iterator[dict[str, str]]:
    times = {name: x.get("ms") for name, x in line["contenders"].items()}
    for name, own in line["contenders"].items():
        if name.startswith("ours"):
            ratios = {x: ms / own["ms"] for x, ms in times.items() if ms and "ms" in own}
            yield {
                "case": line["case"],
                "weights": name.partition("-")[2] or "bf16",
                "plan": _plans(own),
                "µs": _microseconds(own),
                "spread": _cell(own, "spread", "{:.0%}".format),
                "× XLA's bf16": _cell(ratios, "xla-plain", "{:.2f}".format),
                "× our bf16": _cell(ratios, "ours", "{:.2f}".format),
                "results differ": _cell(own, "difference", "{:.1e}".format),
            }


def _loss_rows(line: Line) -> Iterator[dict[str, str]]:
    headings = {"first": "first step", "last": "last tenth", "held_out": "held out"}
    for name, findings in line["contenders"].items():
        losses = findings.get("losses", {})
        yield (
            {"case": f"{line['case']}, {name}"}
            | {heading: _cell(losses, key, "{:.4f}".format) for key, heading in headings.items()}
            | {"over bf16": _cell(findings, "excess", "{:+.2%}".format)}
        )


def _first_call_table(lines: Sequence[Line]) -> Table:
    samples: dict[tuple[str, str], list[float]] = {}
    caches = {"first_call_s": "nothing cached", "cached_first_call_s": "kernels on disk"}
    for line in lines:
        for name, findings in line["contenders"].items():
            for key in filter(findings.__contains__, caches):
                samples.setdefault((name, caches[key]), []).append(findings[key])
    rows = [
        {
            "case": ", ".join(label),
            "median s": f"{statistics.median(seconds):.2f}",
            "longest s": f"{max(seconds):.2f}",
        }
        for label, seconds in samples.items()
    ]
    return Table("first calls", rows, [])


def tables_of(lines: Sequence[Line]) -> Iterator[Table]:
    for suite, own in by_suite(lines).items():
        if suite == MODELS_SUITE:
            yield _models_table(own)
        elif suite == LOSS_SUITE:
            yield Table(suite, [row for line in own for row in _loss_rows(line)], [])
        elif suite == QUANTIZED_SUITE:
            yield Table(suite, [row for line in own for row in _quantized_rows(line)], [])
        elif suite == SCIENCE_SUITE:
            yield Table(suite, list(map(_science_row, own)), [])
        elif suite in (TRANSFORMERS_SUITE, LINALG_SUITE):
            rows = [_way_row(x, way) for x in own for way in WAYS if way in x["contenders"]]
            yield Table(suite, rows, [])
        elif own[0]["is_timed"]:
            rows = [_speed_row(line, name) for line, name in _ours(own)]
            yield Table(suite, rows, list(_summaries(own)))
        else:
            yield from _accuracy_tables(suite, own)
    if (first_calls := _first_call_table(lines)).rows:
        yield first_calls


def progress_line(line: Line) -> str:
    if line["suite"] == MODELS_SUITE:
        row = _model_row(line)
        ratio = row["× plain"] and f", {row['× plain']}× plain"
        return f"{line['case']}: {row['ours ms'] or '?'} ms{ratio}"
    ours, ratios = line["contenders"]["ours"], ratios_of(line)
    figures = [f"{_microseconds(ours)} µs" if "ms" in ours else _error(ours)]
    figures += [f"{ratio:.2f}× {rival}" for rival, ratio in ratios.items()]
    return f"{line['case']}: {', '.join(figures)}"


def show(table: Table, console: Console) -> None:
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for heading in table.headings:
        grid.add_column(
            heading, justify="left" if heading in _TEXT_HEADINGS else "right", overflow="fold"
        )
    for cells in table.cells:
        grid.add_row(*cells)
    console.print(f"\n{table.title}", style="bold")
    console.print(grid, *table.notes, sep="\n")


def as_markdown(table: Table) -> str:
    """Without the title."""
    rules = ["---" if heading in _TEXT_HEADINGS else "--:" for heading in table.headings]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in (table.headings, rules, *table.cells))
    notes = "\n".join(f"- {note}" for note in table.notes)
    return "\n\n".join(filter(None, (grid, notes)))
