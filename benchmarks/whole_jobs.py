"""The speed-ups of whole jobs, and those of them that the README's chart shows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks import tables
from benchmarks.lines import Line, by_suite
from benchmarks.summaries import RANDOM_SUITE
from benchmarks.tables import (
    LINALG_SUITE,
    MODELS_SUITE,
    QUANTIZED_SUITE,
    SCIENCE_SUITE,
    TRANSFORMERS_SUITE,
)

Bar = tuple[str, float]

BURST_MARK = "*"
_TIMED_IN_BURSTS = MODELS_SUITE, RANDOM_SUITE


class _Pick(NamedTuple):
    label: str
    suite: str
    case: str | None
    """None stands for the suite's worst."""
    name: str = "ours"


# Each group ends with the worst that was recorded of its kind.
_CHART = {
    'f32 and complex64 at "highest"': (
        _Pick("Newton-Schulz iteration, 4096²", SCIENCE_SUITE, "newton-schulz f32 4096"),
        _Pick("Lindblad equation, 1024²", SCIENCE_SUITE, "lindblad c64 1024"),
        _Pick("GPT-2 training step", MODELS_SUITE, "gpt2-f32"),
    ),
    "Linear algebra in f32": (
        _Pick(
            "Gaussian process's gradient, 16,384", LINALG_SUITE, "gaussian process gradient 16384"
        ),
        _Pick("triangular solve, 16,384²", LINALG_SUITE, "solve f32 16384, 16384 columns"),
        _Pick("Cholesky, 16,384", LINALG_SUITE, "cholesky f32 16384"),
        _Pick(
            "Cholesky, 6,144, short length scale",
            LINALG_SUITE,
            "cholesky f32 6144, short length scale",
        ),
    ),
    "Training in bf16": (
        _Pick("layer of 64 experts, by lax.ragged_dot", MODELS_SUITE, "experts"),
        _Pick("GPT-2 under scan", TRANSFORMERS_SUITE, "gpt2 bf16"),
        _Pick("Muon update", SCIENCE_SUITE, "muon bf16 4096x4096 and 4096x14336"),
        _Pick("Llama-1B under scan", TRANSFORMERS_SUITE, "llama-1b bf16"),
        _Pick("GPT-2 in Flax, without scan", MODELS_SUITE, "gpt2-bf16"),
        _Pick("one Llama-8B block", TRANSFORMERS_SUITE, "llama-8b block"),
        _Pick("loss over 128,256 classes", TRANSFORMERS_SUITE, "loss, 32768x2560x128256"),
    ),
    "Training in FP8, over bf16": (
        _Pick("one Llama-8B block", TRANSFORMERS_SUITE, "llama-8b block", "ours-tensor"),
        _Pick("GPT-2 in Flax, without scan", MODELS_SUITE, "gpt2-fp8"),
    ),
    "Decoding in bf16": (
        _Pick("8 SwiGLU layers under scan", TRANSFORMERS_SUITE, "decode, 8 layers"),
        _Pick("one Llama-8B block", MODELS_SUITE, "llama-decode"),
    ),
    "Single operations, by direct calls": (
        _Pick("16 rows, int4 weight over bf16", QUANTIZED_SUITE, "16x8192x8192", "ours-int4"),
        _Pick("batch of 128² complex64 matrices", SCIENCE_SUITE, "c64 256 × 128x128x128"),
        _Pick("4096 rows, int8 weight over bf16", QUANTIZED_SUITE, "4096x8192x8192", "ours-int8"),
        _Pick(
            "triangular solve of one vector",
            LINALG_SUITE,
            "solve f32 4096, 1 columns",
            "ours-direct",
        ),
        _Pick("the worst of the random shapes", RANDOM_SUITE, None),
    ),
}


def speed_up(line: Line, name: str = "ours") -> float | None:
    """JAX's time over the variant's."""
    if line["suite"] == MODELS_SUITE:
        return tables.model_ratio(line)
    return tables.ratios_of(line, name).get("JAX")


def _picked(picks: Sequence[_Pick], recorded: dict[str, list[Line]]) -> Iterator[Bar]:
    for label, suite, case, name in picks:
        lines = (line for line in recorded.get(suite, ()) if case in (None, line["case"]))
        if ratios := [ratio for line in lines if (ratio := speed_up(line, name))]:
            yield label + BURST_MARK * (suite in _TIMED_IN_BURSTS), min(ratios)


def charted(lines: Sequence[Line]) -> dict[str, list[Bar]]:
    """By heading, without the jobs that the lines do not hold."""
    recorded = by_suite(lines)
    groups = {heading: list(_picked(picks, recorded)) for heading, picks in _CHART.items()}
    return {heading: bars for heading, bars in groups.items() if bars}


def _way_of(line: Line, name: str) -> str:
    """What the suite's table calls a contender."""
    if line["suite"] == QUANTIZED_SUITE:
        return name.partition("-")[2] or "bf16"
    return tables.WAYS[name] if line["suite"] in (TRANSFORMERS_SUITE, LINALG_SUITE) else ""


def every_way(line: Line) -> Iterator[Bar]:
    """Over plain XLA. Where XLA cannot run the job, the variants are compared with ours."""
    if line["suite"] == MODELS_SUITE:
        if ratio := speed_up(line):
            yield "", ratio
        return
    for name in (name for name in line["contenders"] if name.startswith("ours")):
        ratios, way = tables.ratios_of(line, name), _way_of(line, name)
        if "JAX" in ratios:
            yield way, ratios["JAX"]
        elif "ours" in ratios:
            rival = "our bf16" if line["suite"] == QUANTIZED_SUITE else _way_of(line, "ours")
            yield f"{way}, over {rival}", ratios["ours"]
