"""An epilogue's derivative at its saved pre-activations, as one equation.

So a backward pass keeps those alone, and not the epilogue's steps in f32. And the product before it
can apply it: see absorption.py.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_nuvec.epilogue.evaluation import cotangents_of, jvp_of, of_chosen, tangent_of
from jax_nuvec.epilogue.translation import Translation, Untranslatable
from jax_nuvec.ops.base.lowering import Lowering
from jax_nuvec.ops.base.primitive import types_of
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.dot import absorption


@dataclass(frozen=True, eq=False)
class Derivative:
    """Its operands are the function's arguments, and then the tangents or the cotangent."""

    function: Callable[..., jax.Array]
    moving: tuple[int, ...]
    """The arguments that have tangents."""
    options: Options
    is_transposed: bool = False
    in_kernel: Callable[..., jax.Array] | None = None
    """What a kernel differentiates instead. It equals `function` in the rows that are read."""

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        if self.is_transposed:
            *arguments, cotangent = operands
            return list(cotangents_of(self.function, arguments, self.moving, cotangent).values())
        count = len(operands) - len(self.moving)
        tangents = dict(zip(self.moving, operands[count:], strict=True))
        return [tangent_of(self.function, operands[:count], tangents)]

    def __repr__(self) -> str:
        return f"{'vjp' if self.is_transposed else 'jvp'} by {self.moving}"

    def bind(self, *operands: jax.Array) -> list[jax.Array]:
        """One equation would hide the effects, collectives and tracers of a user's rule."""
        traced = jax.make_jaxpr(self)(*operands)
        if traced.effects or any(isinstance(x, jax.core.Tracer) for x in traced.consts):
            return jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *operands)
        return derivative_p.bind(*operands, derivative=self)

    def as_epilogue(self, *types: Any) -> Translation | None:
        """With the cotangent as the accumulator."""
        if not self.is_transposed:
            return None
        own = replace(self, function=self.in_kernel or self.function)
        traced = jax.make_jaxpr(lambda cotangent, rest: own(*rest, cotangent))(
            types[-1], types[:-1]
        )
        try:
            translation = Translation(traced)
            # Its definitions are made only now, and may be untranslatable too.
            return translation if translation.epilogues else None
        except Untranslatable:
            return None


def _reference(*operands: jax.Array, derivative: Derivative) -> list[jax.Array]:
    return derivative(*operands)


def _regrouped(x: jax.Array, old: Sequence[int], new: Sequence[int]) -> jax.Array:
    """It broadcasts to one shape, and then to another with the same size and last axis."""
    if old == new:
        return x
    if x.size == x.shape[-1]:
        return x.reshape(*[1] * (len(new) - 1), x.shape[-1])
    return jnp.broadcast_to(x, (*old[:-1], x.shape[-1])).reshape(*new[:-1], x.shape[-1])


class _Lowering(Lowering[Derivative]):
    def elsewhere(self) -> Any:
        return self.inline(_reference)

    def for_cuda(self) -> Any:
        if not (found := absorption.absorbed_by(self)):
            return self.elsewhere()
        (first, translation), factors = found
        absorber, count = absorption.ABSORBERS[first.primitive.name], len(factors)
        outputs, cotangent = tuple(x.primal for x in translation.epilogues), self.ctx.avals_in[-1]

        def run(*operands: jax.Array) -> list[jax.Array]:
            inputs = translation.inputs(*operands[count:-1])
            inputs = [_regrouped(x, cotangent.shape, first.outvars[0].aval.shape) for x in inputs]
            results = absorber.run(first.params["product"], outputs, operands[:count], inputs)
            return [x.reshape(cotangent.shape) for x in results]

        avals = [*(x.aval for x in first.invars), *self.ctx.avals_in]
        return mlir.lower_fun(run)(self.ctx.replace(avals_in=avals), *factors, *self.operands)


def _lower(ctx: Any, *operands: Any, derivative: Derivative) -> Any:
    lowering = _Lowering(ctx, *operands, derivative=derivative)
    if len(lowering.platforms) > 1:
        return lowering.elsewhere()
    return lowering.for_platforms(derivative_p)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, derivative: Derivative) -> Any:
    return jvp_of(derivative, primals, tangents)


def transpose_of(
    function: Callable[..., Any], given: Sequence[Any], operands: Sequence[Any]
) -> list[Any]:
    """A primitive's transpose rule, from what the primitive means."""
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    types = (operands[i].aval for i in linear)
    transposed = jax.linear_transpose(of_chosen(function, operands, linear), *types)
    found = dict(zip(linear, transposed(list(map(ad.instantiate_zeros, given))), strict=True))
    return list(map(found.get, range(len(operands))))


def _transpose(given: Sequence[Any], *operands: Any, derivative: Derivative) -> list[Any]:
    count = len(operands) - (1 if derivative.is_transposed else len(derivative.moving))
    # Derivatives never leave an argument undefined, but jax.linear_transpose can.
    if any(map(ad.is_undefined_primal, operands[:count])):
        return transpose_of(derivative, given, operands)
    other = replace(derivative, is_transposed=not derivative.is_transposed)
    found = other.bind(*operands[:count], *map(ad.instantiate_zeros, given))
    pairs = zip(found, operands[count:], strict=True)
    return [None] * count + [x if ad.is_undefined_primal(y) else None for x, y in pairs]


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], *, derivative: Derivative) -> Any:
    if all(axis is None for axis in axes):
        results = derivative_p.bind(*operands, derivative=derivative)
        return results, [None] * len(results)
    results = jax.vmap(derivative, tuple(axes))(*operands)
    return results, [0] * len(results)


derivative_p = Primitive(absorption.DERIVATIVE)
derivative_p.multiple_results = True
derivative_p.def_impl(_reference)
derivative_p.def_abstract_eval(functools.partial(types_of, _reference))
mlir.register_lowering(derivative_p, _lower, cacheable=False)
ad.primitive_jvps[derivative_p] = _jvp
ad.primitive_transposes[derivative_p] = _transpose
batching.fancy_primitive_batchers[derivative_p] = _batch
