"""Drops the work that a function's results do not need."""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import partial_eval


def call_pruned(function: Callable[..., Any], *arrays: jax.Array) -> list[jax.Array]:
    """JAX prunes a program before it lowers it, and not what a lowering rule traces."""
    closed = jax.make_jaxpr(function)(*arrays)
    used = [True] * len(closed.out_avals)
    jaxpr = partial_eval.dce_jaxpr_consts(closed.jaxpr, used, instantiate=True)[0]
    return jax.core.eval_jaxpr(jaxpr, closed.consts, *arrays)
