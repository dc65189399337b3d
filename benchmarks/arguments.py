"""The command line."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from benchmarks.case import DTYPES, LAYOUTS
from benchmarks.contenders import XLA_PEERS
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


def _suite(name: str) -> str:
    if name not in (known := suites()):
        raise argparse.ArgumentTypeError(f"unknown suite {name!r}: choose among {', '.join(known)}")
    return name


def _add_measuring_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--peers",
        type=_peers,
        help=f"in place of the usual ones: none, or some of {','.join(_PEERS)}."
        " xla stands for every xla-* that suits a case, and cublas needs PyTorch",
    )
    add("--output", type=Path, metavar="FILE", help="appends JSON lines to this file")
    add("--rounds", type=_positive, default=5, help="bursts to take the median of (default: 5)")
    add("--jobs", type=_positive, default=os.cpu_count() or 1, help="threads that compile")


def _run_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        _PROGRAM,
        description="Times jax_nuvec beside its peers, and checks each result against float64."
        " A ratio is the peer's time over ours, and JAX is the fastest of the xla-* peers.",
        epilog=f"See also `{_PROGRAM} sweep --help` and `{_PROGRAM} report --help`.",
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
    add("--only", default="", metavar="TEXT", help="runs the cases whose names contain this")
    add("--seed", type=int, default=0, help="picks the random suite's shapes")
    add("--autotune", action="store_true", help="adds our autotuned plan as a contender")
    add(
        "--first-calls",
        choices=("none", "ours", "all"),
        default="ours",
        help="whose first calls to time, one by one (default: ours)."
        " With all, XLA also has the GPU to itself while it autotunes",
    )
    add("--shrink", type=_positive, default=1, metavar="N", help="divides every size, for a CPU")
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


def _report_parser() -> argparse.ArgumentParser:
    description = "Prints recorded lines as Markdown tables. A case's last line counts."
    parser = argparse.ArgumentParser(f"{_PROGRAM} report", description=description)
    parser.add_argument("files", type=Path, nargs="+", metavar="file.jsonl")
    return parser


def parse(words: Sequence[str]) -> tuple[str, argparse.Namespace]:
    """The command, which is "run" unless the first word names another, and its arguments."""
    others = {"sweep": _sweep_parser, "report": _report_parser}
    if words and words[0] in others:
        return words[0], others[words[0]]().parse_args(words[1:])
    return "run", _run_parser().parse_intermixed_args(words)
