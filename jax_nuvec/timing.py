"""Times functions on the device, without host gaps and with a cold L2 cache."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

BURST_SECONDS = 0.025
LOOPS_PER_BURST = 3
_PAUSE_SECONDS = 0.03
# XLA's loop costs about 8 µs a trip.
_TRIP_SECONDS = 1.5e-3
_COLD_BYTES = 200e6
_MOST_SETS = 256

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


def trips_per_loop(calls_per_trip: int, expected_seconds: float) -> int:
    return max(1, round(BURST_SECONDS / LOOPS_PER_BURST / (calls_per_trip * expected_seconds)))


def jax_burst(
    fn: Callable[..., Any], operand_sets: Sequence[Sequence[jax.Array]], expected_seconds: float
) -> Burst:
    """Compiles a loop whose body calls `fn` on every operand set."""
    trips, call = trips_per_loop(len(operand_sets), expected_seconds), jax.jit(fn)

    def loop(results: list[Any], sets: Sequence[Sequence[jax.Array]]) -> list[Any]:
        def body(trip: jax.Array, _: list[Any]) -> list[Any]:
            # Tying the operands to the trip keeps XLA from hoisting the calls out of the loop.
            tied, _ = lax.optimization_barrier((sets, trip))
            return [call(*operands) for operands in tied]

        return lax.fori_loop(0, trips, body, results)

    shapes = [jax.eval_shape(call, *operand_sets[0])] * len(operand_sets)
    jitted = jax.jit(loop, donate_argnums=0, keep_unused=True)
    compiled = jitted.lower(shapes, operand_sets).compile()
    results = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)

    def burst() -> float:
        nonlocal results
        start = time.perf_counter()
        for _ in range(LOOPS_PER_BURST):
            results = compiled(results, operand_sets)
        jax.block_until_ready(results[-1])
        return (time.perf_counter() - start) / (LOOPS_PER_BURST * trips * len(operand_sets))

    return burst


def time_interleaved(bursts: Mapping[str, Burst], rounds: int = 5) -> dict[str, Timing]:
    """Takes turns, so that every contender meets the same clocks and temperature."""
    for burst in bursts.values():
        burst()
    samples: dict[str, list[float]] = {name: [] for name in bursts}
    for _ in range(rounds):
        for name, burst in bursts.items():
            time.sleep(_PAUSE_SECONDS)
            samples[name].append(burst())
    medians = {name: statistics.median(times) for name, times in samples.items()}
    return {
        name: Timing(median, (max(samples[name]) - min(samples[name])) / median)
        for name, median in medians.items()
    }
