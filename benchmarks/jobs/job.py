"""What the measurement needs to know of a job."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

import jax_nuvec as nv
from benchmarks.case import Case


class Job(NamedTuple):
    name: str
    draw: Callable[[int], tuple[Any, ...]]
    """From a seed to the arguments."""
    plain: Callable[..., Any] | None
    """None if XLA cannot run it. The variants are then compared with `ours`."""
    ours: Callable[..., Any]
    precision: str | None
    """For `jax.default_matmul_precision`."""
    case: Case | None = None
    """If the job is one product: the real case whose tolerance it must meet."""
    factors: Callable[..., tuple[Any, Any]] = lambda a, b: (a, b)
    """From a product's arguments to what it multiplies, in any array library."""
    variants: Mapping[str, Callable[..., Any]] = {}
    """Other ways to use jax_nuvec, by name."""


def program(
    name: str,
    fn: Callable[..., Any],
    draw: Callable[[jax.Array], tuple[Any, ...]],
    precision: str | None = None,
    **variants: Callable[..., Any],
) -> Job:
    """`fn` in plain JAX, beside `accelerate(fn)`. `draw` takes a random key."""
    from_seed = jax.jit(lambda seed: draw(jax.random.key(seed, impl="rbg")))
    return Job(name, from_seed, fn, nv.accelerate(fn), precision, variants=variants)
