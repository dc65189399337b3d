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
from benchmarks.lines import Line
from benchmarks.science.job import Job
from benchmarks.tables import SCIENCE_SUITE
from benchmarks.trial import failures_noted_in, plans_in
from jax_nuvec.measurement import timing
from jax_nuvec.measurement.machine import on_gpu
from jax_nuvec.measurement.verification import Reference

# How long a contender runs to reach the power limit, and then how long it is measured.
_SECONDS = 0.4
_BURSTS = 4
# Shorter calls may wait for the host, so they run in a loop on the device.
_SHORT_SECONDS = 400e-6


def _at_precision(precision: str, fn: Callable[..., Any], *operands: jax.Array) -> Any:
    with jax.default_matmul_precision(precision):
        return fn(*operands)


def _difference(plain: jax.Array, ours: jax.Array) -> float:
    """Relative, in the Frobenius norm. On the host, where it needs no compiling."""
    expected, found = (np.asarray(x, np.promote_types(x.dtype, np.float32)) for x in (plain, ours))
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


class _Trial:
    def __init__(self, job: Job) -> None:
        self._job = job
        functions = {"ours": job.ours, "xla-plain": job.plain}
        self._contenders = {
            name: JaxContender(functools.partial(_at_precision, job.precision, fn))
            for name, fn in functions.items()
        }
        self._findings: dict[str, Line] = {name: {} for name in functions}
        self.line: Line = {"suite": SCIENCE_SUITE, "case": job.name, "contenders": self._findings}
        self._results: dict[str, Any] = {}
        self._seconds: dict[str, float] = {}
        self._loops: dict[str, Callable[[timing.OperandSets], timing.Burst]] = {}
        self._set_count = 1

    def running(self) -> list[str]:
        findings = {} if "failure" in self.line else self._findings
        return [name for name, own in findings.items() if "failure" not in own]

    def draw(self) -> None:
        self._operands = jax.block_until_ready(self._job.draw(0))

    def compile(self, name: str) -> None:
        self._contenders[name].compile(self._operands)
        if name == "ours":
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
                if name == "ours" and (breach := expectations.breach(case, errors, is_our_kernel)):
                    own["breach"] = breach
        elif len(results) == len(self._contenders):
            differences = jax.tree.map(_difference, results["xla-plain"], results["ours"])
            self.line["difference"] = largest = float(np.max(jax.tree.leaves(differences)))
            if not math.isfinite(largest):
                self.line["breach"] = f"the difference of the results is {largest}"

    def compile_loop(self, name: str) -> None:
        # The contenders get the same operand sets, and so an equally cold L2.
        if on_gpu() and (shortest := min(self._seconds.values())) < _SHORT_SECONDS:
            self._set_count = timing.sets_needed(sum(x.nbytes for x in self._operands), shortest)
            fn, sets_like = self._contenders[name].product, [self._operands] * self._set_count
            seconds = self._seconds[name]
            self._loops[name] = timing.compile_loop(fn, sets_like, seconds, _SECONDS / _BURSTS)

    def time(self, name: str) -> None:
        if name in self._loops:
            burst = self._loops[name]([self._job.draw(seed) for seed in range(self._set_count)])
        else:
            call = self._contenders[name].bind(self._operands)
            burst = timing.queued_burst(call, self._seconds[name], _SECONDS / _BURSTS)
        seconds, spread = timing.time_sustained(burst, _SECONDS)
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


def measure(jobs: Sequence[Job], threads: int) -> Iterator[Line]:
    """Yields each job's line once it is timed. Steps that measure anything run alone."""
    trials = [_Trial(job) for job in jobs]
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
