"""How each array of a layer's three products is quantised."""

from typing import Any, NamedTuple

import numpy as np

from jax_nuvec.gemm.backends.cublaslt import Granularity
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.fp8.scales import E4M3, E5M2


class Role(NamedTuple):
    """How an array is quantised."""

    granularity: Granularity
    dtype: np.dtype = E4M3
    makes_both_copies: bool = False
    """Needed or not. XLA then merges the passes of products that read one array two ways."""
    gradient_dtype: np.dtype | None = None
    """What its gradient is written and summed over devices in, if not the array's own dtype."""


class Recipe(NamedTuple):
    x: Role
    w: Role
    cotangent: Role


# One scale for a whole cotangent needs e5m2's range.
RECIPES = {
    "tensor": Recipe(
        Role(Granularity.TENSOR), Role(Granularity.TENSOR), Role(Granularity.TENSOR, E5M2)
    ),
    "row": Recipe(*[Role(Granularity.ROW)] * 3),
    "block": Recipe(Role(Granularity.STRIP), Role(Granularity.TILE), Role(Granularity.STRIP)),
}


def recipe_named(function: str, argument: str, name: Any, options: Options) -> Recipe:
    if not isinstance(name, str) or name not in RECIPES:
        raise ValueError(
            f"{function}: {argument} must be one of {', '.join(map(repr, RECIPES))}; got {name!r}"
        )
    if name == "tensor" and options.batch_invariant:
        raise ValueError(
            f"{function}: with {argument}='tensor' every row has a say in the scale, so it cannot"
            " go with batch_invariant=True. Use 'row' or 'block'."
        )
    return RECIPES[name]
