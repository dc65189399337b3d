"""Compiles jobs side by side, then checks and times each. A contender that fails drops out."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

import jax_nuvec as nv
from benchmarks import expectations
from benchmarks.contenders import JaxContender
from benchmarks.differences import largest_difference
from benchmarks.jobs.job import Job
from benchmarks.lines import Line
from benchmarks.trial import failures_noted_in, has_kernels, plans_in
from jax_nuvec.measurement import timing
from jax_nuvec.measurement.machine import on_gpu
from jax_nuvec.measurement.verification import Reference

# How long a contender runs to reach the power limit, and then how long it is measured.
_SECONDS = 0.4
_BURSTS = 4
# Shorter calls may wait for the host, so they run in a loop on the device.
_SHORT_SECONDS = 400e-6
_PLAIN = "xla-plain"


def _at_precision(precision: str | None, fn: Callable[..., Any], *operands: Any) -> Any:
    with jax.default_matmul_precision(precision):
        return fn(*operands)


class _Trial:
    def __init__(self, suite: str, job: Job) -> None:
        self._job = job
        variants = {f"ours-{name}": fn for name, fn in job.variants.items()}
        functions = {"ours": job.ours, **variants, _PLAIN: job.plain}
        self._contenders = {
            name: JaxContender(functools.partial(_at_precision, job.precision, fn))
            for name, fn in functions.items()
            if fn
        }
        self._findings: dict[str, Line] = {name: {} for name in self._contenders}
        self.line: Line = {"suite": suite, "case": job.name, "contenders": self._findings}
        self._results: dict[str, Any] = {}
        self._seconds: dict[str, float] = {}
        self._loops: dict[str, Callable[[timing.OperandSets], timing.Burst]] = {}
        self._set_count = 1

    def running(self) -> list[str]:
        findings = {} if "failure" in self.line else self._findings
        return [name for name, own in findings.items() if "failure" not in own]

    def draw(self) -> None:
        self._operands = jax.block_until_ready(self._job.draw(0))
        self.line["has_kernels"] = has_kernels()

    def compile(self, name: str) -> None:
        self._contenders[name].compile(self._operands)
        self._findings[name]["temporary_bytes"] = self._contenders[name].temporary_bytes()
        if name != _PLAIN:
            records = nv.explain(self._contenders[name].product)(*self._operands)
            self._findings[name] |= plans_in(records)

    def run_once(self, name: str) -> None:
        call = self._contenders[name].bind(self._operands)
        self._results[name] = jax.block_until_ready(call())
        self._seconds[name] = timing.queued_seconds(call)

    def check(self) -> None:
        """A product against float64, and a program against XLA's result."""
        results, self._results = self._results, {}
        if case := self._job.case:
            factors = self._job.factors(*map(np.asarray, self._operands))
            reference = Reference(*factors, flushes_subnormals=not on_gpu())
            for name, result in results.items():
                errors, own = reference.errors(result), self._findings[name]
                own["errors"] = errors._asdict()
                is_our_kernel = own.get("reason") is None
                if name != _PLAIN and (breach := expectations.breach(case, errors, is_our_kernel)):
                    own["breach"] = breach
        elif (expected := results.pop(_PLAIN if self._job.plain else "ours", None)) is not None:
            for name, result in results.items():
                own = self._findings[name]
                own["difference"] = largest = float(largest_difference(expected, result))
                if not math.isfinite(largest):
                    own["breach"] = f"the difference of the results is {largest}"

    def compile_loop(self, name: str) -> None:
        # The contenders get the same operand sets, and so an equally cold L2.
        if on_gpu() and (shortest := min(self._seconds.values())) < _SHORT_SECONDS:
            operand_bytes = sum(x.nbytes for x in jax.tree.leaves(self._operands))
            self._set_count = timing.sets_needed(operand_bytes, shortest)
            fn, sets_like = self._contenders[name].product, [self._operands] * self._set_count
            seconds = self._seconds[name]
            self._loops[name] = timing.compile_loop(fn, sets_like, seconds, _SECONDS / _BURSTS)

    def time(self, name: str) -> None:
        if name in self._loops:
            burst = self._loops[name]([self._job.draw(seed) for seed in range(self._set_count)])
        else:
            call = self._contenders[name].bind(self._operands)
            burst = timing.queued_burst(call, self._seconds[name], _SECONDS / _BURSTS)
        # A spread needs a second burst, however long a call takes.
        duration = max(_SECONDS, 1.5 * timing.LOOPS_PER_BURST * self._seconds[name])
        seconds, spread = timing.time_sustained(burst, duration)
        self._findings[name] |= {"ms": seconds * 1e3, "spread": spread, "sets": self._set_count}


def _for_jobs(step: Callable[[_Trial], None], trials: Sequence[_Trial], mapper: Callable) -> None:
    def attempt(trial: _Trial) -> None:
        with failures_noted_in(trial.line):
            step(trial)

    list(mapper(attempt, [trial for trial in trials if trial.running()]))


def _for_contenders(
    step: Callable[[_Trial, str], None], trials: Sequence[_Trial], mapper: Callable = map
) -> None:
    def attempt(pair: tuple[_Trial, str]) -> None:
        with failures_noted_in(pair[0].line["contenders"][pair[1]]):
            step(*pair)

    list(mapper(attempt, [(trial, name) for trial in trials for name in trial.running()]))


def measure(suite: str, jobs: Sequence[Job], threads: int) -> Iterator[Line]:
    """Yields each job's line once it is timed. Steps that measure anything run alone."""
    trials = [_Trial(suite, job) for job in jobs]
    with ThreadPoolExecutor(threads) as pool:
        _for_jobs(_Trial.draw, trials, pool.map)
        # The programs come last, and take longest to compile.
        _for_contenders(_Trial.compile, trials[::-1], pool.map)
        _for_contenders(_Trial.run_once, trials)
        _for_jobs(_Trial.check, trials, pool.map)
        _for_contenders(_Trial.compile_loop, trials, pool.map)
    for trial in trials:
        _for_contenders(_Trial.time, [trial])
        yield trial.line
