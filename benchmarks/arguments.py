"""The command line."""

import argparse
import functools
import math
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from benchmarks.case import DTYPES, LAYOUTS
from benchmarks.contenders import XLA_PEERS
from benchmarks.models.workload import MODELS
from benchmarks.suites import DEFAULT_SUITES, suites

_PROGRAM = "python -m benchmarks"
_PEERS = "xla", *XLA_PEERS, "cublas"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer; got {text!r}")
    return int(text)


def _three_sizes(text: str) -> tuple[int, ...]:
    sizes = text.split("x")
    if len(sizes) != 3 or not all(size.isdecimal() and int(size) for size in sizes):
        complaint = f"must be three positive integers, as in 128x256x64; got {text!r}"
        raise argparse.ArgumentTypeError(complaint)
    return tuple(map(int, sizes))


def _peers(text: str) -> tuple[str, ...]:
    names = () if text == "none" else tuple(text.split(","))
    for name in names:
        if name not in _PEERS:
            complaint = f"unknown peer {name!r}: choose among {', '.join(_PEERS)}, or give none"
            raise argparse.ArgumentTypeError(complaint)
    return names


def _one_of(known: Collection[str], kind: str, name: str) -> str:
    """Unlike `choices`, this lets a list of names be empty."""
    if name not in known:
        raise argparse.ArgumentTypeError(
            f"unknown {kind} {name!r}: choose among {', '.join(known)}"
        )
    return name


_suite = functools.partial(_one_of, suites(), "suite")
_model = functools.partial(_one_of, MODELS, "model")


def _add_output(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    text = "appends JSON lines to this file"
    parser.add_argument("--output", type=Path, metavar="FILE", required=required, help=text)


def _add_tiny(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tiny", action="store_true", help="uses tiny sizes, for a CPU")


def _add_timing_arguments(
    parser: argparse.ArgumentParser, *, rounds: int = 5, needs_output: bool = False
) -> None:
    _add_output(parser, required=needs_output)
    parser.add_argument(
        "--rounds",
        type=_positive,
        default=rounds,
        help="bursts to take the median of (default: %(default)s)",
    )


def _add_jobs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", type=_positive, default=os.cpu_count() or 1, help="threads that compile"
    )


def _add_only(parser: argparse.ArgumentParser) -> None:
    text = "runs the cases whose names contain this"
    parser.add_argument("--only", default="", metavar="TEXT", help=text)


def _add_shrink(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shrink", type=_positive, default=1, metavar="N", help="divides every size, for a CPU"
    )


def _add_measuring_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--peers",
        type=_peers,
        help=f"in place of the usual ones: none, or some of {','.join(_PEERS)}."
        " xla stands for every xla-* that suits a case, and cublas needs PyTorch",
    )
    _add_timing_arguments(parser)
    _add_jobs(parser)


def _run_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        _PROGRAM,
        description="Times jax_nuvec beside its peers, and checks each result against float64."
        " A ratio is the peer's time over ours, and JAX is the fastest of the xla-* peers.",
        epilog=f"The other commands, each with its own --help: {', '.join(_OTHER_PARSERS)}.",
    )
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        type=_suite,
        metavar="suite",
        help=f"any of {', '.join(suites())} (default: {' '.join(DEFAULT_SUITES)})",
    )
    _add_measuring_arguments(parser)
    _add_only(parser)
    add("--seed", type=int, default=0, help="picks the random suite's shapes")
    add("--autotune", action="store_true", help="adds our autotuned plan as a contender")
    add(
        "--first-calls",
        choices=("none", "ours", "all"),
        default="ours",
        help="whose first calls to time, one by one (default: ours)."
        " With all, XLA also has the GPU to itself while it autotunes",
    )
    _add_shrink(parser)
    return parser


def _sweep_parser() -> argparse.ArgumentParser:
    description = "Times tile choices for one shape, beside the planner's."
    parser = argparse.ArgumentParser(f"{_PROGRAM} sweep", description=description)
    add = parser.add_argument
    add("shape", type=_three_sizes, metavar="MxNxK")
    add("--dtype", choices=DTYPES, default="bf16")
    add("--layout", choices=LAYOUTS, default="nn", help="t for an operand stored transposed")
    add("--batch", type=_positive, default=1)
    add("--tiles", type=_three_sizes, nargs="+", metavar="BMxBNxBK", help="default: usual ones")
    add("--split-k", type=_positive, nargs="+", default=[None], metavar="PARTS")
    _add_measuring_arguments(parser)
    parser.set_defaults(first_calls="none", peers=())
    return parser


def _models_parser() -> argparse.ArgumentParser:
    description = "Times whole models with and without jax_nuvec.accelerate."
    parser = argparse.ArgumentParser(f"{_PROGRAM} models", description=description)
    add = parser.add_argument
    add("models", nargs="*", type=_model, metavar="model", help=f"default: {' '.join(MODELS)}")
    _add_timing_arguments(parser)
    _add_tiny(parser)
    return parser


def _jobs_parser(suite: str, subject: str) -> argparse.ArgumentParser:
    description = f"Times {subject}, beside plain XLA at a sustained load."
    parser = argparse.ArgumentParser(f"{_PROGRAM} {suite}", description=description)
    _add_only(parser)
    _add_output(parser)
    _add_jobs(parser)
    _add_shrink(parser)
    return parser


def _science_parser() -> argparse.ArgumentParser:
    subject = "complex, symmetric and decaying products, and programs made of them"
    return _jobs_parser("science", subject)


def _transformers_parser() -> argparse.ArgumentParser:
    subject = "transformers' layers under scan, and gradients with operands of two dtypes"
    return _jobs_parser("transformers", subject)


def _quantized_parser() -> argparse.ArgumentParser:
    return _jobs_parser("quantized", "products with int4, int8, MXFP4 and FP8 weights")


def _linalg_parser() -> argparse.ArgumentParser:
    return _jobs_parser(
        "linalg", "Cholesky factorisations, triangular solves and a Gaussian process"
    )


def _loss_parser() -> argparse.ArgumentParser:
    description = (
        "Trains a small transformer in bf16 and with each FP8 recipe. Compares the losses."
    )
    parser = argparse.ArgumentParser(f"{_PROGRAM} fp8-loss", description=description)
    add = parser.add_argument
    add("--steps", type=_positive, default=400, help="default: %(default)s")
    add("--seed", type=_positive, default=1, help="picks the first parameters and the batches")
    add("--experts", type=int, choices=(0, 8, 64), default=0, help="adds a layer of this many")
    _add_output(parser)
    _add_tiny(parser)
    return parser


def _calibrate_parser() -> argparse.ArgumentParser:
    description = "Refits the rates of the planner's cost model."
    parser = argparse.ArgumentParser(f"{_PROGRAM} calibrate", description=description)
    steps = parser.add_subparsers(dest="step", required=True)

    collect = steps.add_parser("collect", help="checks and times many plans, on a GPU")
    add = collect.add_argument
    add("suites", nargs="*", type=_suite, metavar="suite", help="their shapes go first")
    add("--random", type=_positive, default=0, metavar="N", help="adds this many random shapes")
    add("--seed", type=int, default=0, help="picks the random shapes")
    add("--plans", type=_positive, default=12, help="the most for a shape (default: 12)")
    add(
        "--sets",
        type=_positive,
        default=32,
        help="the most operand sets in a loop (default: 32)."
        " More keep L2 cold for smaller shapes, and take longer to compile",
    )
    add("--seconds", type=_positive, default=math.inf, help="starts no shape after this long")
    _add_timing_arguments(collect, rounds=3, needs_output=True)
    _add_jobs(collect)
    _add_shrink(collect)

    fit = steps.add_parser("fit", help="fits the rates to collected times, with no GPU")
    fit.add_argument("files", type=Path, nargs="+", metavar="file.jsonl")
    fit.add_argument("--write", action="store_true", help="writes each architecture's rates file")

    compact = steps.add_parser("compact", help="keeps collected times in one line for each shape")
    compact.add_argument("files", type=Path, nargs="+", metavar="file.jsonl")
    compact.add_argument("--output", type=Path, required=True, help="is replaced")
    return parser


def _report_parser() -> argparse.ArgumentParser:
    description = "Prints recorded lines as Markdown tables. A case's last line counts."
    parser = argparse.ArgumentParser(f"{_PROGRAM} report", description=description)
    add = parser.add_argument
    add("files", type=Path, nargs="+", metavar="file.jsonl")
    add(
        "--update",
        type=Path,
        nargs="+",
        metavar="page.md",
        help="prints no table, and rewrites those between <!-- figures: TITLE --> and <!-- end -->",
    )
    add("--chart", type=Path, metavar="FILE", help="draws the speed-ups, as .svg or .png")
    add("--job-chart", type=Path, metavar="FILE", help="draws those of the README's whole jobs")
    return parser


_OTHER_PARSERS = {
    "models": _models_parser,
    "science": _science_parser,
    "transformers": _transformers_parser,
    "quantized": _quantized_parser,
    "linalg": _linalg_parser,
    "fp8-loss": _loss_parser,
    "sweep": _sweep_parser,
    "calibrate": _calibrate_parser,
    "report": _report_parser,
}


def parse(words: Sequence[str]) -> tuple[str, argparse.Namespace]:
    """The command, which is "run" unless the first word names another, and its arguments."""
    if words and words[0] in _OTHER_PARSERS:
        return words[0], _OTHER_PARSERS[words[0]]().parse_args(words[1:])
    return "run", _run_parser().parse_intermixed_args(words)
