"""What the functions that wrap a user's function have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np


def require_function(fn: Any, usage: str) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function, as in {usage}; got {type(fn).__name__}")


def split_arrays(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """A pytree's arrays, and a function that puts others in their places among its other leaves."""
    leaves, structure = jax.tree.flatten(tree)
    places = range(len(leaves))
    array_types = jax.Array, np.ndarray, jax.ShapeDtypeStruct
    others = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, array_types)}

    def rebuild(arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        return jax.tree.unflatten(
            structure, [others[i] if i in others else next(given) for i in places]
        )

    return [leaf for i, leaf in enumerate(leaves) if i not in others], rebuild
