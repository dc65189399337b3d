"""Checks and times the candidate plans of many shapes.

A group of shapes compiles on every core and is then timed alone, since a thread that holds the
interpreter for a few milliseconds would spoil a burst as short as these.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_nuvec as nv
from benchmarks.calibration.candidates import diverse_plans
from benchmarks.calibration.measurements import plan_line
from benchmarks.case import OURS, Case
from benchmarks.contenders import our_product
from benchmarks.lines import Line
from benchmarks.operands import drawer
from benchmarks.trial import failures_noted_in
from jax_nuvec import timing, tuning
from jax_nuvec.planning.cost import estimate
from jax_nuvec.planning.plan import Plan
from jax_nuvec.primitives import lowering
from jax_nuvec.primitives.records import Record, Task

_BURST_SECONDS, _PAUSE_SECONDS = 0.003, 0.001
# A group that has begun runs past the time limit.
_LARGEST_GROUP = 12


class Settings(NamedTuple):
    plans: int
    sets: int
    jobs: int
    rounds: int
    seconds: float


class _Compiled(NamedTuple):
    call: Callable[..., jax.Array]
    burst_over: Callable[[timing.OperandSets], timing.Burst]


def records_of(case: Case) -> tuple[Record, ...]:
    return nv.explain(our_product(case, OURS))(*jax.eval_shape(drawer(case), 0))


class _Shape:
    """Starts compiling as it is made."""

    def __init__(self, name: str, task: Task, settings: Settings, pool: Executor) -> None:
        self.name, self._task, problem = name, task, task.problem
        self._plans = diverse_plans(problem, task.device, settings.plans)
        self._result = tuning._buffer_like(problem, problem.result)
        matrices = problem.a, problem.b, *problem.inputs
        self._likes = [tuning._buffer_like(problem, matrix) for matrix in matrices]
        call_bytes = sum(map(problem.bytes_of, (problem.result, *matrices)))
        needed = timing.sets_needed(call_bytes, self._expected_seconds(self._plans[0]))
        self._set_count = min(needed, settings.sets)
        self._checker = pool.submit(self._compile_checker)
        self._compiled = [pool.submit(self._compile, plan) for plan in self._plans]
        self._warmed = pool.submit(self._warm_up)

    def _expected_seconds(self, plan: Plan) -> float:
        return estimate(plan, self._task.device) * 1e-6

    def _operands(self, index: int) -> list[jax.Array]:
        first_seed = index * len(self._likes)
        return [tuning._draw(seed, like) for seed, like in enumerate(self._likes, first_seed)]

    def _compile_checker(self) -> Callable[..., jax.Array]:
        return tuning._is_right.lower(self._task, self._result, self._likes).compile()

    def _warm_up(self) -> None:
        """Compiles what fills the loops' operands and results."""
        self._operands(0)
        jnp.zeros(self._result.shape, self._result.dtype)

    def _compile(self, plan: Plan) -> _Compiled:
        @jax.jit
        def call(*operands: jax.Array) -> jax.Array:
            return lowering.run_plan(plan, self._task.device, operands, self._result)

        sets_like, expected = [self._likes] * self._set_count, self._expected_seconds(plan)
        loop = timing.compile_loop(call, sets_like, expected, _BURST_SECONDS)
        return _Compiled(call.lower(*self._likes).compile(), loop)

    def wait_until_compiled(self) -> None:
        futures: list[Future[Any]] = [self._checker, self._warmed, *self._compiled]
        for future in futures:
            future.exception()

    def measure(self, rounds: int) -> Iterator[Line]:
        """Plans take turns, as many at once as there is room for the results of."""
        problem, device = self._task.problem, self._task.device
        is_right = self._checker.result()
        sets = list(map(self._operands, range(self._set_count)))
        result_bytes = self._set_count * problem.bytes_of(problem.result)
        at_once = math.ceil(tuning._RESULT_BYTES_AT_ONCE / result_bytes)
        for indices in _groups(range(len(self._plans)), at_once):
            lines = {
                i: plan_line(self.name, device, problem, self._plans[i].choice) for i in indices
            }
            bursts = {}
            for index, line in lines.items():
                with failures_noted_in(line):
                    compiled = self._compiled[index].result()
                    if not is_right(compiled.call(*sets[0]), sets[0]):
                        raise ArithmeticError("the result is wrong")
                    bursts[index] = compiled.burst_over(sets)
            for index, timed in timing.time_interleaved(bursts, rounds, _PAUSE_SECONDS).items():
                lines[index] |= {"microseconds": timed.seconds * 1e6, "spread": timed.spread}
            yield from lines.values()


def _groups(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while group := list(itertools.islice(iterator, size)):
        yield group


def collect(cases: Iterable[Case], settings: Settings) -> Iterator[Line]:
    """Yields a line for each plan, and one for each shape that fails as a whole."""
    deadline, seen = time.monotonic() + settings.seconds, set()

    def in_time(items: Iterable[Any]) -> Iterator[Any]:
        return itertools.takewhile(lambda _: time.monotonic() < deadline, items)

    with ThreadPoolExecutor(settings.jobs) as pool:
        for group in _groups(in_time(cases), min(settings.jobs, _LARGEST_GROUP)):
            shapes = []
            for case in in_time(group):
                with failures_noted_in(line := {"case": case.name}):
                    for task in (record._task for record in records_of(case)):
                        if task and task.problem not in seen:
                            seen.add(task.problem)
                            shapes.append(_Shape(case.name, task, settings, pool))
                if "failure" in line:
                    yield line
            for shape in shapes:
                shape.wait_until_compiled()
            for shape in shapes:
                with failures_noted_in(line := {"case": shape.name}):
                    yield from shape.measure(settings.rounds)
                if "failure" in line:
                    yield line
