"""`accelerate`: a user's function, with its products replaced by ours."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jax_nuvec.acceleration.rewriting import call_rewritten
from jax_nuvec.acceleration.state import call_with_state
from jax_nuvec.settings import current_options
from jax_nuvec.wrapping import require_function

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _call(fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    return call_with_state(functools.partial(call_rewritten, current_options()), fn, args, kwargs)


def accelerate(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fn`, with our kernels for the products that they are expected to run faster than XLA.

    Each product keeps the precision that it has in XLA, and takes in the transposes around it and
    the element-wise work after it. JAX arrays among the arguments are traced on every call, so put
    `jax.jit` outside. `explain` lists the products taken and those left.
    """
    require_function(fn, "accelerate(fn)(*args)")

    if not jax.tree_util.all_leaves([fn]):
        # A module stays a pytree, so that its parameters can still be trained.
        return jax.tree_util.Partial(_call, fn)
    return functools.wraps(fn, updated=())(lambda *args, **kwargs: _call(fn, *args, **kwargs))
