"""Whether an epilogue's derivative takes in the product that makes its cotangent.

Transposition meets the two one after the other, and cannot know that nothing else reads the
cotangent. So they are joined as they are lowered: the derivative emits both, and the product only
zeros that nothing reads.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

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
    is_fp8: bool = False
    """Its operands are then stacks of matrices, and so its result may be reshaped on the way."""


ABSORBERS: dict[str, Absorber] = {}
"""By the name of a product's primitive."""


class Joined(NamedTuple):
    first: Any
    """The product's equation."""
    translation: Translation


def _is_reshape(eqn: Any) -> bool:
    return bool(eqn) and eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is None


def _reshaped(level: Level, var: Any) -> Any:
    """What the variable becomes, through reshapes that are each the only reader of theirs."""
    while len(readers := level.readers(var)) == 1 and _is_reshape(readers[0]):
        (var,) = readers[0].outvars
    return var


def _has_kernel(lowering: Lowering[Any], absorber: Absorber, first: Any) -> bool:
    if absorber.is_fp8:
        return Lowering(lowering.ctx, **first.params).device.capabilities.has_wgmma
    return all(x.aval.dtype in FLOATS for x in first.invars[:2])


def _joined(lowering: Lowering[Any], level: Level, first: Any, second: Any) -> Joined | None:
    """Both lowerings ask this, and get the same answer."""
    if not (first and second and second.primitive.name == DERIVATIVE):
        return None
    absorber, result = ABSORBERS.get(first.primitive.name), first.outvars[0]
    cotangent = _reshaped(level, result) if absorber and absorber.is_fp8 else result
    if not (
        absorber
        and absorber.is_bare(first)
        and second.invars[-1] is cotangent
        and len(level.readers(cotangent)) == 1
        and first.ctx == second.ctx
        and not is_partitioned_by_xla(lowering.ctx)
        and cotangent.aval.shape[-1:] == result.aval.shape[-1:]
        and _has_kernel(lowering, absorber, first)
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
    reader = next(iter(level.readers(_reshaped(level, level.eqn.outvars[0]))), None)
    if _joined(lowering, level, level.eqn, reader) is None:
        return None
    return lowering.inline(lambda *_, product: jnp.zeros(lowering.avals[-1].shape, product.dtype))


def absorbed_by(lowering: Lowering[Any]) -> tuple[Joined, list[Any]] | None:
    """For a derivative. It also gives the values of the product's operands."""
    if (level := _own_level(lowering)) is None:
        return None
    writer = level.writer(level.eqn.invars[-1])
    while _is_reshape(writer):
        writer = level.writer(writer.invars[0])
    joined = _joined(lowering, level, writer, level.eqn)
    return joined and (joined, list(map(level.read, joined.first.invars)))
