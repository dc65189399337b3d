"""The commands: run suites, models or jobs, sweep tiles, calibrate, report on recorded lines."""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich.progress import Progress

from benchmarks import linalg, pages, quantized, tables
from benchmarks.arguments import parse
from benchmarks.calibration import commands as calibration
from benchmarks.case import TUNED, Case
from benchmarks.jobs.job import Job
from benchmarks.jobs.measuring import measure as measure_jobs
from benchmarks.lines import Line, append_line, read_results
from benchmarks.models import comparison
from benchmarks.models.workload import MODELS, workload_named
from benchmarks.runner import Settings, run_cases
from benchmarks.suites import DEFAULT_SUITES, suites
from benchmarks.sweep import sweep_cases, usual_tiles
from benchmarks.terminal import announce, conclude, plain_console, publish
from jax_nuvec.measurement.machine import describe_machine, on_gpu

Cases = list[tuple[str, Case]]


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


def _measure(cases: Cases, arguments: argparse.Namespace) -> int:
    console, machine = plain_console(), describe_machine()
    cases = _with_peers(cases, arguments.peers, machine)
    announce(machine, arguments.output, console)
    lines, settings = [], Settings(arguments.jobs, arguments.rounds, arguments.first_calls)
    # No thread may redraw the bar while bursts are timed.
    bar = Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )
    with bar:
        task = bar.add_task("Measuring", total=len(cases))
        for line in run_cases(cases, settings):
            publish(line, arguments.output, console)
            lines.append(line)
            bar.update(task, advance=1, refresh=True)
    return conclude(lines, console)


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


def _models(arguments: argparse.Namespace) -> int:
    try:
        workloads = {x: workload_named(x, tiny=arguments.tiny) for x in arguments.models or MODELS}
    except ImportError as error:
        sys.exit(f'The models need Flax and Optax, from pip install ".[benchmarks]": {error}')
    console, lines = plain_console(), []
    announce(describe_machine(), arguments.output, console)
    for name, workload in workloads.items():
        lines.append(
            comparison.measure(name + " tiny" * arguments.tiny, workload, arguments.rounds)
        )
        publish(lines[-1], arguments.output, console)
    return conclude(lines, console)


def _jobs(suite: str, every_job: Sequence[Job], arguments: argparse.Namespace) -> int:
    if not (jobs := [job for job in every_job if arguments.only in job.name]):
        sys.exit(f"No case of the {suite} suite has {arguments.only!r} in its name.")
    console, lines = plain_console(), []
    announce(describe_machine(), arguments.output, console)
    for line in measure_jobs(suite, jobs, arguments.jobs):
        publish(line, arguments.output, console)
        lines.append(line)
    return conclude(lines, console)


def _science(arguments: argparse.Namespace) -> int:
    try:
        from benchmarks.science import products, programs
    except ImportError as error:
        sys.exit(f'The science suite needs Optax, from pip install ".[benchmarks]": {error}')
    jobs = *products.jobs(arguments.shrink), *programs.jobs(arguments.shrink)
    return _jobs(tables.SCIENCE_SUITE, jobs, arguments)


def _transformers(arguments: argparse.Namespace) -> int:
    from benchmarks.transformers import experts, losses, products, programs

    jobs = [
        job for part in (products, programs, losses, experts) for job in part.jobs(arguments.shrink)
    ]
    return _jobs(tables.TRANSFORMERS_SUITE, jobs, arguments)


def _quantized(arguments: argparse.Namespace) -> int:
    return _jobs(tables.QUANTIZED_SUITE, quantized.jobs(arguments.shrink), arguments)


def _linalg(arguments: argparse.Namespace) -> int:
    return _jobs(tables.LINALG_SUITE, linalg.jobs(arguments.shrink), arguments)


def _fp8_loss(arguments: argparse.Namespace) -> int:
    try:
        from benchmarks import fp8_loss
    except ImportError as error:
        sys.exit(f'Training needs Optax, from pip install ".[benchmarks]": {error}')
    console = plain_console()
    announce(describe_machine(), arguments.output, console)
    line = fp8_loss.measure(
        arguments.steps, arguments.seed, tiny=arguments.tiny, experts=arguments.experts
    )
    append_line(line, arguments.output)
    return conclude([line], console)


def _draw_chart(lines: Sequence[Line], path: Path, *, of_jobs: bool) -> None:
    try:
        from benchmarks import plots
    except ImportError as error:
        sys.exit(f'A chart needs Matplotlib, from pip install ".[benchmarks]": {error}')
    try:
        plots.save(plots.job_speed_ups(lines) if of_jobs else plots.speed_ups(lines), path)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot draw {path}: {error}")


def _report(arguments: argparse.Namespace) -> int:
    machines, lines = read_results(arguments.files)
    if arguments.chart:
        _draw_chart(lines, arguments.chart, of_jobs=False)
    if arguments.job_chart:
        _draw_chart(lines, arguments.job_chart, of_jobs=True)
    if arguments.update:
        pages.update(arguments.update, pages.figures_of(machines, lines))
    else:
        figures = pages.report_of(machines, lines)
        print(*(f"### {title}\n\n{text}" for title, text in figures.items()), sep="\n\n")
    for line in lines:
        for failure in tables.failures(line):
            print(f"\n{failure}")
    return 0


def main(words: Sequence[str]) -> int:
    # NVRTC has a cache of its own, which would flatter first calls.
    os.environ.setdefault("CUDA_CACHE_DISABLE", "1")
    command, arguments = parse(words)
    if command == "calibrate":
        steps = calibration.collect, calibration.compact, calibration.fit
        return {step.__name__: step for step in steps}[arguments.step](arguments)
    measuring = {"run": _run, "sweep": _sweep, "models": _models, "fp8-loss": _fp8_loss}
    jobs = {
        "science": _science,
        "transformers": _transformers,
        "quantized": _quantized,
        "linalg": _linalg,
    }
    return {**measuring, **jobs, "report": _report}[command](arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
