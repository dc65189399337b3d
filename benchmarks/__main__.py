"""The commands: run suites, sweep tiles, report on recorded lines."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from benchmarks import tables
from benchmarks.arguments import parse
from benchmarks.case import TUNED, Case
from benchmarks.runner import Settings, run_cases
from benchmarks.suites import DEFAULT_SUITES, suites
from benchmarks.sweep import sweep_cases, usual_tiles
from jax_nuvec.machine import describe_machine, machine_line, on_gpu

Cases = list[tuple[str, Case]]

_WIDTH_IN_A_FILE = 200


def _console() -> Console:
    width = None if sys.stdout.isatty() else _WIDTH_IN_A_FILE
    return Console(markup=False, highlight=False, emoji=False, width=width)


def _torch_version() -> str:
    """Raises ImportError or OSError unless PyTorch can run on JAX's device."""
    from benchmarks import cublas

    if on_gpu() and not cublas.reaches_the_gpu():
        raise ImportError(f"PyTorch {cublas.version()} finds no GPU")
    return cublas.version()


def _with_peers(cases: Cases, asked: tuple[str, ...] | None, machine: dict[str, str]) -> Cases:
    """Gives the cases the peers that were asked for, or those of their own that can run."""
    if asked is not None:
        cases = [(suite, replace(case, peers=asked)) for suite, case in cases]
    if any("cublas" in case.peers for _, case in cases) and (asked or on_gpu()):
        try:
            machine["PyTorch"] = _torch_version()
        except (ImportError, OSError) as error:
            if asked:
                sys.exit(f"The cublas peer needs PyTorch: {error}")
            print(f"cuBLAS is left out, since it needs PyTorch: {error}")
    if "PyTorch" in machine:
        return cases
    return [
        (suite, replace(case, peers=tuple(peer for peer in case.peers if peer != "cublas")))
        for suite, case in cases
    ]


def _record(line: tables.Line, output: Path | None) -> None:
    try:
        with open(output or os.devnull, "a", encoding="utf-8") as file:
            print(json.dumps(line), file=file)
    except OSError as error:
        sys.exit(f"Cannot write to {output}: {error.strerror}")


def _measure(cases: Cases, arguments: argparse.Namespace) -> int:
    console, machine = _console(), describe_machine()
    cases = _with_peers(cases, arguments.peers, machine)
    _record({"machine": machine}, arguments.output)
    console.print(machine_line(machine))
    if not on_gpu():
        console.print("There is no GPU, so jax_nuvec runs through lax.")
    lines, settings = [], Settings(arguments.jobs, arguments.rounds, arguments.first_calls)
    # No thread may redraw the bar while bursts are timed.
    bar = Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )
    with bar:
        task = bar.add_task("Measuring", total=len(cases))
        for line in run_cases(cases, settings):
            _record(line, arguments.output)
            lines.append(line)
            console.print(tables.progress_line(line), *tables.failures(line), sep="\n")
            bar.update(task, advance=1, refresh=True)
    for table in tables.tables_of(lines):
        tables.show(table, console)
    if failures := [failure for line in lines for failure in tables.failures(line)]:
        console.print("", *failures, sep="\n", style="red", soft_wrap=True)
    return 1 if failures else 0


def _run(arguments: argparse.Namespace) -> int:
    table, tuned = suites(arguments.seed), (TUNED,) * arguments.autotune
    cases = [
        (suite, replace(case.shrunk(arguments.shrink), variants=case.variants + tuned))
        for suite in dict.fromkeys(arguments.suites or DEFAULT_SUITES)
        for case in table[suite]
        if arguments.only in case.name
    ]
    if not cases:
        sys.exit(f"No case of those suites has {arguments.only!r} in its name.")
    return _measure(cases, arguments)


def _sweep(arguments: argparse.Namespace) -> int:
    m, n, k = arguments.shape
    case = Case(arguments.dtype, m, n, k, arguments.layout, arguments.batch)
    cases, skipped = sweep_cases(
        case, arguments.tiles or usual_tiles(case.dtype), arguments.split_k
    )
    if skipped:
        print(f"Skipped, since they cannot run {case.name}: {', '.join(skipped)}")
    if not cases:
        sys.exit("No tile is left to time.")
    return _measure([("sweep", case) for case in cases], arguments)


def _report(arguments: argparse.Namespace) -> int:
    machines, lines = [], {}
    for path in arguments.files:
        try:
            for text in filter(str.strip, path.read_text(encoding="utf-8").splitlines()):
                line = json.loads(text)
                if "machine" in line:
                    machines.append(machine_line(line["machine"]))
                else:
                    # A sweep has several lines for its case, each with other tiles.
                    tiles = tuple(line["contenders"]) if line["suite"] == "sweep" else ()
                    lines[line["suite"], line["case"], tiles] = line
        except OSError as error:
            sys.exit(f"Cannot read {path}: {error.strerror}")
        except (ValueError, KeyError, TypeError) as error:
            sys.exit(f"{path} does not hold the lines that --output writes: {error!r}")
    failures = [failure for line in lines.values() for failure in tables.failures(line)]
    markdown = map(tables.as_markdown, tables.tables_of(list(lines.values())))
    print(*dict.fromkeys(machines), *markdown, *failures, sep="\n\n")
    return 0


def main(words: Sequence[str]) -> int:
    # NVRTC has a cache of its own, which would flatter first calls.
    os.environ.setdefault("CUDA_CACHE_DISABLE", "1")
    command, arguments = parse(words)
    return {"run": _run, "sweep": _sweep, "report": _report}[command](arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
