"""A product that quantises its operands, and on the way back its cotangents."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jax_nuvec.epilogue.evaluation import Epilogue, tangent_of
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.dot.autodiff import reads
from jax_nuvec.ops.dot.derivative import Derivative
from jax_nuvec.ops.dot.reference import NO_EPILOGUE, PREACTIVATIONS
from jax_nuvec.ops.fp8.quantize.primitive import Stored
from jax_nuvec.ops.fp8.recipes import Recipe, Role
from jax_nuvec.ops.fp8.scales import dequantized
from jax_nuvec.ops.fp8.stored import copies_of, stored_as
from jax_nuvec.ops.fp8.tangent import linear_in

Copies = dict[bool, Stored]
"""By whether they are transposed."""


class Arguments(NamedTuple):
    x: Any
    weights: Sequence[Any]
    """`w`, and then any gate."""
    inputs: Sequence[Any] = ()
    """The epilogue's."""


@dataclass(frozen=True)
class Layer(ABC):
    """Of matrices, or stacks of them. Pairs are of x and w. `rows` is a subclass's own integers."""

    recipe: Recipe
    has_k_first: tuple[bool, bool]
    dtypes: tuple[np.dtype, np.dtype]
    result_dtype: np.dtype
    options: Options
    outputs: tuple[Epilogue, ...]

    @abstractmethod
    def quantize(self, rows: Any, name: str, array: jax.Array, *copies: bool) -> Copies:
        """`name` is that of the array's role."""

    @abstractmethod
    def multiply(
        self, rows: Any, outputs: tuple[Epilogue, ...], quantized: Arguments
    ) -> list[jax.Array]: ...

    @abstractmethod
    def apply(self, rows: Any, *arguments: jax.Array) -> list[jax.Array]:
        """The results, from the pre-activations and the inputs. It can be differentiated."""

    def in_kernel(self, rows: Any, *arguments: jax.Array) -> list[jax.Array]:
        """What a kernel differentiates. In the rows that are read, it has `apply`'s derivative."""
        return self.apply(rows, *arguments)

    def spread(self, rows: Any, place: int, x: jax.Array, like: jax.Array) -> jax.Array:
        """The input at this place, with the type of a pre-activation."""
        return jnp.broadcast_to(x.astype(jnp.float32), like.shape).astype(like.dtype)

    @abstractmethod
    def by_tangent_of_x(self, rows: Any, tangent: jax.Array, w: jax.Array) -> jax.Array:
        """The product without FP8. `w` is its saved copy, dequantised, and so has K first."""

    @abstractmethod
    def by_tangent_of_w(self, rows: Any, x: jax.Array, tangent: jax.Array) -> jax.Array:
        """Likewise."""

    @abstractmethod
    def gradient_of_x(self, rows: Any, pairs: Sequence[Sequence[Stored]], dtype: Any) -> jax.Array:
        """The sum of each pair's product."""

    @abstractmethod
    def gradient_of_w(self, rows: Any, pair: Sequence[Stored], dtype: Any) -> jax.Array: ...

    def role(self, name: str) -> Role:
        return getattr(self.recipe, name)

    def __call__(self, rows: Any, given: Arguments) -> list[jax.Array]:
        return _multiply(self, rows, given, [stored_as(w) for w in given.weights])


def _quantized(
    layer: Layer, rows: Any, given: Arguments, stored: Sequence[Any], saves: tuple[bool, bool]
) -> tuple[Arguments, list[Any]]:
    """What it saves of an operand is the copy in which K is not the last axis."""
    used, saved = [], []
    for place, (array, own) in enumerate(
        zip([given.x, *given.weights], [None, *stored], strict=True)
    ):
        transposed, save = layer.has_k_first[place > 0], saves[place > 0]
        needed = (False, True) if save else (transposed,)
        quantize = functools.partial(layer.quantize, rows, "w" if place else "x", array)
        copies = copies_of(own, quantize, needed)
        used.append(copies[transposed])
        saved.append(copies[not transposed] if save else None)
    return Arguments(used[0], used[1:], given.inputs), saved


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _multiply(layer: Layer, rows: Any, given: Arguments, stored: Sequence[Any]) -> list[jax.Array]:
    return layer.multiply(
        rows, layer.outputs, _quantized(layer, rows, given, stored, (False, False))[0]
    )


class _Saved(NamedTuple):
    rows: Any
    of_x: Sequence[Any]
    """For each weight whose product moves: x's copy, or None if that weight is constant."""
    of_weights: Sequence[Any]
    """Each is None if x is constant."""


def _forward(layer: Layer, saved: _Saved, tangents: Arguments) -> list[jax.Array]:
    """The tangents of the products. A constant's is None."""
    rows, dtype = saved.rows, layer.dtypes[0] if len(set(layer.dtypes)) == 1 else jnp.float32

    def term(multiply: Callable[..., jax.Array], *pair: Any) -> list[jax.Array]:
        if any(x is None for x in pair):
            return []
        values = (dequantized(*x) if isinstance(x, tuple) else x for x in pair)
        return [multiply(rows, *(x.astype(dtype) for x in values))]

    terms = (
        term(layer.by_tangent_of_x, tangents.x, w) + term(layer.by_tangent_of_w, x, of_w)
        for x, w, of_w in zip(saved.of_x, saved.of_weights, tangents.weights, strict=True)
    )
    return [functools.reduce(jnp.add, x) for x in terms]


def _backward(layer: Layer, saved: _Saved, cotangents: Sequence[jax.Array]) -> Arguments:
    rows = saved.rows
    written = [
        dtype if role.gradient_dtype is None else role.gradient_dtype
        for role, dtype in zip(layer.recipe, layer.dtypes, strict=False)
    ]
    # x's gradient is w times the cotangent, and w's is x times the transposed cotangent.
    for_x, of_weights = [], []
    for cotangent, *others in zip(cotangents, saved.of_weights, saved.of_x, strict=True):
        needed = [is_for_w for is_for_w in (False, True) if others[is_for_w] is not None]
        copies = layer.quantize(rows, "cotangent", cotangent, *needed)
        pairs = {x: (copies[x], others[x])[:: -1 if layer.has_k_first[x] else 1] for x in needed}
        for_x += [pairs[False]] if False in pairs else []
        of_w = layer.gradient_of_w(rows, pairs[True], written[1]) if True in pairs else None
        of_weights.append(None if of_w is None else of_w.astype(layer.dtypes[1]))
    of_x = layer.gradient_of_x(rows, for_x, written[0]).astype(layer.dtypes[0]) if for_x else None
    return Arguments(of_x, of_weights)


def _tangents_of_products(
    layer: Layer, rows: Any, copies: Sequence[Any], tangents: Arguments
) -> dict[int, jax.Array]:
    """By the weight's place."""
    (x, *weights), of_x = copies, tangents.x
    moving = {i: y for i, y in enumerate(tangents.weights) if y is not None or of_x is not None}
    if not moving:
        return {}
    of_weights = list(moving.values())
    saved = _Saved(
        rows, [None if y is None else x for y in of_weights], [weights[i] for i in moving]
    )
    passes = functools.partial(_forward, layer), functools.partial(_backward, layer)
    return dict(zip(moving, linear_in(Arguments(of_x, of_weights), saved, *passes), strict=True))


def _tangents_of_results(
    layer: Layer, rows: Any, given: Arguments, arguments: list[Any], moving: dict[int, jax.Array]
) -> list[jax.Array]:
    """A backward pass keeps only the `arguments` that it reads: pre-activations and inputs."""
    count, bias = len(given.weights), layer.outputs[0].bias
    kept = jax.checkpoint(layer.apply, prevent_cse=False)

    def tangents(arguments: Sequence[Any], moving: dict[int, Any], rows: Any) -> list[jax.Array]:
        return tangent_of(functools.partial(kept, rows), arguments, moving)

    others = {i for i in moving if i >= count} - ({bias} if 0 in moving else set())
    if others or len(layer.outputs) > 1:
        return tangents(arguments, moving, rows)
    traced = jax.make_jaxpr(
        lambda rows, moving, x: tangent_of(functools.partial(layer.apply, rows), x, moving)
    )(rows, moving, arguments)
    if not all(reads(traced, -1 - i) for i in range(len(arguments))):
        return tangents(arguments, moving, rows)
    # As one equation, which would keep an unread argument, it can be a product's epilogue.
    if bias in moving:
        # The bias's gradient is then a sum of the pre-activation's, which is written anyway.
        moving[0] += layer.spread(rows, bias - count, moving.pop(bias), arguments[0])
    integers, structure = jax.tree.flatten(rows)

    def flat(function: Callable[..., Any]) -> Callable[..., jax.Array]:
        end = len(arguments)
        return lambda *x: function(jax.tree.unflatten(structure, x[end:]), *x[:end])[0]

    how = flat(kept), tuple(moving), layer.options
    derivative = Derivative(*how, in_kernel=flat(layer.in_kernel))
    return derivative.bind(*arguments, *integers, *moving.values())


def unless_zero(tangents: Any) -> Any:
    """The pytree with None for each symbolic zero."""
    return jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, tangents)


def _jvp(layer: Layer, primals: Sequence[Any], changes: Sequence[Any]) -> Any:
    (rows, given, stored), tangents = primals, unless_zero(changes[1])
    saves = any(x is not None for x in tangents.weights), tangents.x is not None
    quantized, copies = _quantized(layer, rows, given, stored, saves)
    count, is_bare = len(given.weights), layer.outputs == NO_EPILOGUE
    # Pre-activations that the derivative does not read are dropped as dead code.
    own, accumulators = [x.primal for x in layer.outputs], PREACTIVATIONS[:count]
    outputs = layer.outputs if is_bare else (*own, *(x for x in accumulators if x not in own))
    of_inputs = {i: x for i, x in enumerate(tangents.inputs, count) if x is not None}
    if not (is_bare or any(saves)):
        # Only the epilogue's inputs move. Apart from the product, it has higher derivatives too.
        constants = layer.multiply(rows, accumulators, quantized._replace(inputs=()))
        arguments = [*constants, *given.inputs]
        apply = functools.partial(layer.apply, rows)
        return apply(*arguments), tangent_of(apply, arguments, of_inputs)
    results = layer.multiply(rows, outputs, quantized)
    moving = _tangents_of_products(layer, rows, copies, tangents)
    if is_bare:
        return results, [moving[0]]
    arguments = [*(results[outputs.index(x)] for x in accumulators), *given.inputs]
    moving |= of_inputs
    return results[: len(own)], _tangents_of_results(layer, rows, given, arguments, moving)


_multiply.defjvp(_jvp, symbolic_zeros=True)
