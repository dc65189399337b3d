"""Keeps the tables in Markdown pages equal to the recorded lines."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks import summaries, tables, targets
from benchmarks.lines import Line
from jax_nuvec.runtime.files import write_atomically

_START, _END = r"<!-- figures: (?P<title>.+?) -->", "<!-- end -->"
# Without its end, a table must not swallow the prose up to the next one's.
_MARKED = re.compile(rf"(?P<start>{_START})(?P<rest>(?:(?!<!--).)*{_END})?", re.DOTALL)


def _by_title(machines: Iterable[str], every_table: Iterable[tables.Table]) -> dict[str, str]:
    filled = (table for table in every_table if table.rows)
    return {"machine": "\n\n".join(machines)} | {x.title: tables.as_markdown(x) for x in filled}


def _distinct(machines: Sequence[str]) -> list[str]:
    """Without our version, which a checkout shares with the last release, and without repeats."""
    named = dict.fromkeys(re.sub(r", jax_nuvec [^,]*", "", machine) for machine in machines)
    return [x for x in named if not any(other.startswith(f"{x}, ") for other in named)]


def report_of(machines: Sequence[str], lines: Sequence[Line]) -> dict[str, str]:
    """Markdown by title, with every row, the notes under the tables, and the targets."""
    overview = summaries.headline(lines), summaries.summary(lines), targets.verdicts(lines)
    return _by_title(machines, (*overview, *tables.tables_of(lines)))


def figures_of(machines: Sequence[str], lines: Sequence[Line]) -> dict[str, str]:
    """Markdown by title, for pages. The summary stands for the notes under the tables."""
    condensed = summaries.headline(lines), summaries.summary(lines), summaries.random_shapes(lines)
    in_full = (x for x in tables.tables_of(lines) if x.title != summaries.RANDOM_SUITE)
    return _by_title(_distinct(machines), (*condensed, *(x._replace(notes=[]) for x in in_full)))


def updated(page: str, figures: Mapping[str, str]) -> str:
    def rewrite(match: re.Match[str]) -> str:
        if not match["rest"]:
            raise ValueError(f"{match['start']} has no {_END}")
        if match["title"] not in figures:
            # An empty block waits for its first lines.
            if match["rest"].strip() == _END:
                return match[0]
            raise ValueError(f"the lines hold no figures for {match['start']}")
        return f"{match['start']}\n\n{figures[match['title']]}\n\n{_END}"

    return _MARKED.sub(rewrite, page)


def update(paths: Sequence[Path], figures: Mapping[str, str]) -> None:
    for path in paths:
        try:
            page = path.read_text(encoding="utf-8")
            if (rewritten := updated(page, figures)) != page:
                write_atomically(path, rewritten.encode())
        except (OSError, ValueError) as error:
            sys.exit(f"Cannot update {path}: {error}")
