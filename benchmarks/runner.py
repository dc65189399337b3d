"""Takes cases through their steps, a group at a time so that compiling can use every core."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.case import Case
from benchmarks.environment import variable_set
from benchmarks.trial import Entry, Trial, failures_noted_in

Step = Callable[[Trial, Entry], None]

# Each case of a group holds one set of operands, and a result for each contender.
_LARGEST_GROUP = 8


@dataclass(frozen=True)
class Settings:
    jobs: int
    rounds: int
    first_calls: str
    """Whose to time: "none", "ours" or "all"."""


def _take_step(step: Step, trials: Sequence[Trial], tunings: Path, mapper: Callable = map) -> None:
    def attempt(pair: tuple[Trial, Entry]) -> None:
        with failures_noted_in(pair[1].findings):
            step(*pair)

    pairs = [(trial, entry) for trial in trials for entry in trial.running().values()]
    # Only the tuned contender sees stored plans. The variable binds all threads, so it goes apart.
    for is_tuned, file in (False, "none.json"), (True, "tuned.json"):
        with variable_set("NUVEC_TUNINGS", str(tunings / file)):
            list(mapper(attempt, [pair for pair in pairs if pair[1].is_tuned == is_tuned]))


def _get_ready(trials: Sequence[Trial], settings: Settings, tunings: Path) -> None:
    """Steps that measure anything run alone; the others run side by side."""
    with ThreadPoolExecutor(settings.jobs) as pool:
        list(pool.map(Trial.prepare, trials))
        if settings.first_calls != "none":
            step = functools.partial(Trial.time_first_calls, of_peers=settings.first_calls == "all")
            _take_step(step, trials, tunings)
        _take_step(Trial.tune, trials, tunings)
        # The single calls go first, so that the loops find XLA's autotuning done.
        _take_step(Trial.compile, trials, tunings, pool.map)
        _take_step(Trial.run_once, trials, tunings)
        _take_step(Trial.check, trials, tunings, pool.map)
        _take_step(Trial.compile_loop, trials, tunings, pool.map)
        _take_step(Trial.resize_short_loop, trials, tunings)
        _take_step(Trial.compile_loop, trials, tunings, pool.map)


def run_cases(cases: Sequence[tuple[str, Case]], settings: Settings) -> Iterator[dict[str, Any]]:
    """Takes pairs of a suite's name and a case, and yields each one's line once it is timed."""
    size = max(1, min(settings.jobs // 2, _LARGEST_GROUP))
    with tempfile.TemporaryDirectory() as tunings:
        for start in range(0, len(cases), size):
            trials = [Trial(suite, case) for suite, case in cases[start : start + size]]
            _get_ready(trials, settings, Path(tunings))
            while trials:
                trial = trials.pop(0)
                trial.time(settings.rounds)
                yield trial.line()
