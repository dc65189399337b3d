"""Draws recorded lines."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks import summaries, tables, whole_jobs
from benchmarks.lines import Line, by_suite
from benchmarks.whole_jobs import Bar

_GAIN, _LOSS, _NEUTRAL = "#1f77b4", "#d95f02", "#555555"
_LEVEL = "#999999"
# Times move by about this much between runs.
_NOISE = 0.03
_SUITES = {
    **summaries.PRODUCT_SUITES,
    tables.SCIENCE_SUITE: "science, over plain XLA",
    tables.LINALG_SUITE: "linalg, over plain XLA",
    tables.TRANSFORMERS_SUITE: "transformers, over plain XLA",
    tables.MODELS_SUITE: "whole models, over plain XLA",
}


def _blank(x_label: str, y_label: str = "", height: float = 4.5) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(8, height), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#eeeeee")
    return figure, axes


def _timed(line: Line) -> dict[str, dict[str, Any]]:
    return {name: findings for name, findings in line["contenders"].items() if "ms" in findings}


def _nothing_to_compare(lines: Sequence[Line], complaint: str) -> Figure:
    if not any(map(tables.runs_through_lax, lines)):
        raise ValueError(complaint)
    figure, axes = _blank("no speed-ups: jax_nuvec ran through lax", height=1)
    axes.set(xticks=[], yticks=[])
    return figure


def _scale_for_ratios(axes: Axes) -> None:
    axes.axvline(1, color=_NEUTRAL, linewidth=0.6, zorder=0.9)
    axes.set_xscale("log")
    limits, ticks = axes.get_xlim(), (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 10, 20)
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(limits)


def speed_ups(lines: Sequence[Line]) -> Figure:
    """A dot for every case of the main suites."""
    recorded = by_suite(lines)
    rows = {
        label: ratios
        for suite, label in _SUITES.items()
        if (ratios := list(filter(None, map(whole_jobs.speed_up, recorded.get(suite, ())))))
    }
    if not rows:
        return _nothing_to_compare(lines, "no case of the main suites was timed beside JAX")
    figure, axes = _blank("speed-up over the fastest way in JAX", height=1 + 0.3 * len(rows))
    for row, ratios in enumerate(rows.values()):
        colours = [_GAIN if ratio >= 1 else _LOSS for ratio in ratios]
        axes.scatter(ratios, [row] * len(ratios), s=30, c=colours, alpha=0.7, linewidths=0)
        axes.scatter(statistics.geometric_mean(ratios), row, s=170, c="black", marker="|", lw=1)
    for label, colour in ("faster", _GAIN), ("slower", _LOSS):
        axes.scatter([], [], s=30, c=colour, label=label)
    axes.scatter([], [], s=170, c="black", marker="|", lw=1, label="geometric mean")
    _scale_for_ratios(axes)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.legend(loc="upper right")
    return figure


def _rows_for(
    groups: Mapping[str, Sequence[Bar]], x_label: str
) -> tuple[Figure, Axes, dict[int, float]]:
    """Lists the labels under their headings, and gives each bar's value by its row."""
    rows: list[tuple[str, float | None]] = []
    for heading, bars in groups.items():
        # A bar with no label shares its heading's row.
        rows += [(heading, None), *bars] if bars[0][0] else [(heading, bars[0][1])]
    figure, axes = _blank(x_label, height=0.7 + 0.19 * len(rows))
    axes.set_yticks(range(len(rows)), [label for label, _ in rows], fontsize=9)
    for text, (_, value) in zip(axes.get_yticklabels(), rows, strict=True):
        text.set_fontweight("bold" if value is None else "normal")
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")
    axes.set_ylim(len(rows) - 0.3, -0.7)
    return figure, axes, {row: value for row, (_, value) in enumerate(rows) if value is not None}


def _ratio_bars(groups: Mapping[str, Sequence[Bar]], x_label: str) -> Figure:
    figure, axes, ratios = _rows_for(groups, x_label)
    kinds = {
        ("faster", _GAIN): {row: x for row, x in ratios.items() if x > 1 + _NOISE},
        ("level", _LEVEL): {row: x for row, x in ratios.items() if abs(x - 1) <= _NOISE},
        ("slower", _LOSS): {row: x for row, x in ratios.items() if x < 1 - _NOISE},
    }
    for (label, colour), own in kinds.items():
        if own:
            axes.barh(list(own), [x - 1 for x in own.values()], left=1, color=colour, label=label)
    for row, ratio in ratios.items():
        axes.text(max(ratio, 1), row, f" {ratio:.2f}×", va="center", fontsize=9)
    axes.set_xlim(min(1, *ratios.values()) / 1.2, max(1, *ratios.values()) * 1.5)
    _scale_for_ratios(axes)
    axes.legend(loc="lower right")
    return figure


def job_speed_ups(lines: Sequence[Line]) -> Figure:
    """The README's chart."""
    if not (groups := whole_jobs.charted(lines)):
        return _nothing_to_compare(lines, "none of the chart's jobs was timed beside XLA")
    load = f"at a sustained load, or {whole_jobs.BURST_MARK} in bursts"
    return _ratio_bars(groups, f"speed-up over plain XLA ({load})")


def suite_speed_ups(lines: Sequence[Line], suite: str) -> Figure:
    """Every job of one suite, in every way that it was run."""
    own = by_suite(lines).get(suite, [])
    if not (groups := {x["case"]: bars for x in own if (bars := list(whole_jobs.every_way(x)))}):
        return _nothing_to_compare(own, f"no job of the {suite} suite was timed beside another")
    return _ratio_bars(groups, "speed-up over plain XLA")


def temporary_memory(lines: Sequence[Line]) -> Figure:
    """What each way to run the transformers' jobs takes beside its arguments and results."""
    groups: dict[str, list[Bar]] = {}
    for line in by_suite(lines).get(tables.TRANSFORMERS_SUITE, ()):
        for name, way in tables.WAYS.items():
            if (size := line["contenders"].get(name, {}).get("temporary_bytes")) is not None:
                groups.setdefault(line["case"], []).append((way, size / 1e6))
    if not groups:
        raise ValueError("no job of the transformers suite was compiled")
    figure, axes, sizes = _rows_for(groups, "temporary memory, MB")
    bars = axes.barh(list(sizes), list(sizes.values()), color=_GAIN)
    axes.bar_label(bars, fmt=" %.0f", fontsize=9)
    axes.margins(x=0.1)
    return figure


def _cubes(lines: Sequence[Line]) -> Iterator[Line]:
    """The plain products of square matrices."""
    for line in lines:
        size = line.get("m")
        if line["case"] == f"{line.get('dtype')} {size}x{size}x{size} nn":
            yield line


def speed_against_size(lines: Sequence[Line], dtype: str) -> Figure:
    curves: dict[str, dict[int, float]] = {}
    for line in _cubes(lines):
        if line["dtype"] == dtype and line["suite"] in ("sizes", "square", "f32"):
            for name, findings in _timed(line).items():
                curves.setdefault(name, {})[line["m"]] = findings["tflop_per_s"]
    if not curves:
        raise ValueError(f"no square {dtype} case of the suites sizes, square and f32 was timed")
    figure, axes = _blank("M = N = K", "TFLOP/s")
    for name, rates in curves.items():
        axes.plot(*zip(*sorted(rates.items()), strict=True), marker="o", label=name)
    axes.set(title=dtype, ylim=(0, None))
    figure.legend(loc="outside right upper")
    return figure


def accuracy_against_speed(lines: Sequence[Line], size: int) -> Figure:
    """Every way to multiply two f32 matrices of this size."""
    points = {
        (line["dtype"], name): (findings["tflop_per_s"], findings["errors"]["frobenius"])
        for line in _cubes(lines)
        if line["m"] == size and line["suite"] in ("f32", "tf32", "3xtf32")
        for name, findings in _timed(line).items()
        # The peers of 3×TF32 are those of true f32.
        if line["dtype"] != "3xtf32" or name == "ours"
    }
    if not points:
        raise ValueError(f"no case of size {size} in the suites f32, tf32 and 3xtf32 was timed")
    figure, axes = _blank("TFLOP/s", "relative Frobenius error")
    for (dtype, name), point in points.items():
        marker = "*" if name == "ours" else "o"
        axes.plot(*point, marker, markersize=14 if name == "ours" else 7, label=f"{dtype}: {name}")
    axes.set(title=f"f32 operands, {size}³", yscale="log", xlim=(0, None))
    figure.legend(loc="outside right upper")
    return figure


def tile_sweep(lines: Sequence[Line]) -> Figure:
    """The last shape that was swept."""
    if not (swept := by_suite(lines).get("sweep")):
        raise ValueError("no line comes from the sweep command")
    case = swept[-1]["case"]
    times = {
        name.removeprefix("ours-").replace("ours", "the planner's choice"): 1e3 * findings["ms"]
        for line in swept
        if line["case"] == case
        for name, findings in _timed(line).items()
    }
    names = sorted(times, key=times.__getitem__, reverse=True)
    figure, axes = _blank("µs", height=1.2 + 0.25 * len(names))
    colours = [_NEUTRAL if name[0].isdigit() else _GAIN for name in names]
    axes.bar_label(axes.barh(names, [times[x] for x in names], color=colours), fmt=" %.1f")
    axes.set(title=case, ymargin=0.01)
    return figure


def save(figure: Figure, path: Path) -> None:
    """The same lines give the same bytes, and text stays text."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jax_nuvec"}):
        figure.savefig(path, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
