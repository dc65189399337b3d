"""Whether an epilogue's derivative takes in the product that makes its cotangent.

Transposition meets the two one after the other, and cannot know that nothing else reads the
cotangent. So they are joined as they are lowered: the derivative emits both, and the product only
zeros that nothing reads.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_nuvec.epilogue.evaluation import Epilogue
from jax_nuvec.epilogue.translation import FLOATS, Translation
from jax_nuvec.ops.base.lowering import Lowering, is_partitioned_by_xla
from jax_nuvec.runtime import surroundings
from jax_nuvec.runtime.surroundings import Level

DERIVATIVE = "nuvec_epilogue_derivative"


class Absorber(NamedTuple):
    is_bare: Callable[[Any], bool]
    """Whether an equation of its primitive can still take an epilogue."""
    run: Callable[[Any, tuple[Epilogue, ...], Sequence[Any], Sequence[Any]], list[Any]]
    """Takes that equation's product, the new outputs, its operands, and the outputs' inputs."""


ABSORBERS: dict[str, Absorber] = {}
"""By the name of a product's primitive."""


class Joined(NamedTuple):
    first: Any
    """The product's equation."""
    translation: Translation


def _joined(lowering: Lowering[Any], level: Level, first: Any, second: Any) -> Joined | None:
    """Both lowerings ask this, and get the same answer."""
    if not (first and second and second.primitive.name == DERIVATIVE):
        return None
    absorber, cotangent = ABSORBERS.get(first.primitive.name), first.outvars[0]
    if not (
        absorber
        and absorber.is_bare(first)
        and second.invars[-1] is cotangent
        and len(level.readers(cotangent)) == 1
        and first.ctx == second.ctx
        and not is_partitioned_by_xla(lowering.ctx)
        and all(x.aval.dtype in FLOATS for x in first.invars[:2])
        and all(x.aval == cotangent.aval for x in second.outvars)
    ):
        return None
    translation = second.params["derivative"].as_epilogue(*(x.aval for x in second.invars))
    return translation and Joined(first, translation)


def _own_level(lowering: Lowering[Any]) -> Level | None:
    levels = surroundings.levels()
    return levels[0] if levels and levels[0].eqn.primitive is lowering.ctx.primitive else None


def placeholder(lowering: Lowering[Any]) -> Any:
    """For a product: the zeros that it lowers to if it is absorbed, or else None."""
    if (level := _own_level(lowering)) is None:
        return None
    reader = next(iter(level.readers(level.eqn.outvars[0])), None)
    if _joined(lowering, level, level.eqn, reader) is None:
        return None
    return lowering.inline(lambda *_, product: jnp.zeros(lowering.avals[-1].shape, product.dtype))


def absorbed_by(lowering: Lowering[Any]) -> tuple[Joined, list[Any]] | None:
    """For a derivative. It also gives the values of the product's operands."""
    if (level := _own_level(lowering)) is None:
        return None
    joined = _joined(lowering, level, level.writer(level.eqn.invars[-1]), level.eqn)
    return joined and (joined, list(map(level.read, joined.first.invars)))
