"""Times functions on the device, without host gaps and with a cold L2 cache."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

BURST_SECONDS = 0.025
LOOPS_PER_BURST = 4
_PAUSE_SECONDS = 0.03
# XLA's loop costs about 8 µs a trip.
_TRIP_SECONDS = 1.5e-3
_COLD_BYTES = 200e6
_MOST_SETS = 256
_QUEUED_CALLS = 16

Name = TypeVar("Name")
OperandSets = Sequence[Sequence[jax.Array]]
Burst = Callable[[], float]
"""Runs for about BURST_SECONDS, and returns the seconds that one call took."""


class Timing(NamedTuple):
    seconds: float
    """The median over the rounds."""
    spread: float
    """The slowest round less the fastest, as a fraction of the median."""


def sets_needed(bytes_per_call: int, expected_seconds: float) -> int:
    """How many distinct operand sets keep L2 cold and make a trip of the loop long enough."""
    needed = max(_COLD_BYTES / bytes_per_call, _TRIP_SECONDS / expected_seconds)
    return min(math.ceil(needed), _MOST_SETS)


def trips_per_loop(
    calls_per_trip: int, expected_seconds: float, burst_seconds: float = BURST_SECONDS
) -> int:
    return max(1, round(burst_seconds / LOOPS_PER_BURST / (calls_per_trip * expected_seconds)))


def seconds_per_call(call: Callable[[], Any], wait: Callable[[Any], Any], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = call()
    wait(result)
    return (time.perf_counter() - start) / calls


def seconds_per_loop(queue_loop: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """One burst. `wait` takes what `queue_loop` gives, and returns when that loop has ended.

    The clock runs from the first loop's end, with another always queued. Starting it at the first
    dispatch would count about a millisecond of JAX's work on the host.
    """
    running, ends = queue_loop(), []
    for _ in range(LOOPS_PER_BURST - 1):
        queued = queue_loop()
        wait(running)
        ends.append(time.perf_counter())
        running = queued
    wait(running)
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def queued_seconds(
    call: Callable[[], Any], wait: Callable[[Any], Any] = jax.block_until_ready
) -> float:
    """Roughly what a call takes, or what dispatching it takes if that is more."""
    for calls in 1, _QUEUED_CALLS:
        # The first try may wait for an allocator to grow.
        seconds = min(seconds_per_call(call, wait, calls) for _ in range(2))
        if seconds > _TRIP_SECONDS:
            break
    return seconds


def queued_burst(call: Callable[[], Any], expected_seconds: float, burst_seconds: float) -> Burst:
    """For a call that is long enough to hide its own dispatch."""
    calls = trips_per_loop(1, expected_seconds, burst_seconds)

    def queue_loop() -> Any:
        for _ in range(calls):
            result = call()
        return result

    return lambda: seconds_per_loop(queue_loop, jax.block_until_ready) / calls


def compile_loop(
    fn: Callable[..., Any],
    sets_like: Sequence[Sequence[Any]],
    expected_seconds: float,
    burst_seconds: float = BURST_SECONDS,
) -> Callable[[OperandSets], Burst]:
    """Compiles a loop whose body calls `fn` on every operand set. It reads only their shapes."""
    trips, call = trips_per_loop(len(sets_like), expected_seconds, burst_seconds), jax.jit(fn)
    if jax.default_backend() == "cpu":
        trips = 1  # There XLA hoists the calls out of the loop despite the barrier.

    def loop(results: list[Any], sets: OperandSets) -> tuple[list[Any], jax.Array]:
        def body(trip: jax.Array, _: list[Any]) -> list[Any]:
            # Tying the operands to the trip keeps XLA from hoisting the calls out of the loop.
            tied, _ = lax.optimization_barrier((sets, trip))
            return [call(*operands) for operands in tied]

        # The next loop takes the results, so the scalar is what can be waited for.
        return lax.fori_loop(0, trips, body, results), jnp.zeros(())

    shapes = [jax.eval_shape(call, *sets_like[0])] * len(sets_like)
    jitted = jax.jit(loop, donate_argnums=0, keep_unused=True)
    compiled = jitted.lower(shapes, sets_like).compile()

    def burst_over(operand_sets: OperandSets) -> Burst:
        results = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)

        def queue_loop() -> jax.Array:
            nonlocal results
            results, end = compiled(results, operand_sets)
            return end

        calls = trips * len(operand_sets)
        return lambda: seconds_per_loop(queue_loop, jax.block_until_ready) / calls

    return burst_over


def jax_burst(fn: Callable[..., Any], operand_sets: OperandSets, expected_seconds: float) -> Burst:
    """Compiles the loop and gives it its operands."""
    return compile_loop(fn, operand_sets, expected_seconds)(operand_sets)


def _timing_of(samples: Sequence[float]) -> Timing:
    median = statistics.median(samples)
    return Timing(median, (max(samples) - min(samples)) / median)


def time_sustained(burst: Burst, seconds: float) -> Timing:
    """Runs with no pause for `seconds`, to reach the power limit, and then measures as long."""
    for _ in range(2):
        end = time.perf_counter() + seconds
        samples = [burst()]
        while time.perf_counter() < end:
            samples.append(burst())
    return _timing_of(samples)


def time_interleaved(
    bursts: Mapping[Name, Burst], rounds: int = 5, pause_seconds: float = _PAUSE_SECONDS
) -> dict[Name, Timing]:
    """Takes turns, so that every contender meets the same clocks and temperature."""
    for burst in bursts.values():
        burst()
    samples: dict[Name, list[float]] = {name: [] for name in bursts}
    for _ in range(rounds):
        for name, burst in bursts.items():
            time.sleep(pause_seconds)
            samples[name].append(burst())
    return {name: _timing_of(times) for name, times in samples.items()}
