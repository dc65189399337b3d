"""What the science suite needs to know of a job."""

from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.case import Case
from benchmarks.operands import Operands


class Job(NamedTuple):
    name: str
    draw: Callable[[int], Operands]
    """From a seed to the arguments."""
    plain: Callable[..., Any]
    ours: Callable[..., Any]
    precision: str
    """For `jax.default_matmul_precision`."""
    case: Case | None = None
    """If the job is one product: the real case whose tolerance it must meet."""
    factors: Callable[..., tuple[Any, Any]] = lambda a, b: (a, b)
    """From a product's arguments to what it multiplies, in any array library."""
