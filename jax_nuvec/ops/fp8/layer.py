"""A product that quantises its operands, and on the way back its cotangents."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jax_nuvec.epilogue.evaluation import Epilogue, of_chosen
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.dot.reference import NO_EPILOGUE, PREACTIVATIONS
from jax_nuvec.ops.fp8.quantize.primitive import Stored
from jax_nuvec.ops.fp8.recipes import Recipe, Role
from jax_nuvec.ops.fp8.reverse_only import reverse_only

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

    @abstractmethod
    def gradient_of_x(self, rows: Any, pairs: Sequence[Sequence[Stored]], dtype: Any) -> jax.Array:
        """The sum of each pair's product."""

    @abstractmethod
    def gradient_of_w(self, rows: Any, pair: Sequence[Stored], dtype: Any) -> jax.Array: ...

    def role(self, name: str) -> Role:
        return getattr(self.recipe, name)

    def __call__(self, rows: Any, given: Arguments) -> list[jax.Array]:
        return _run(self, rows, given)


def _quantized(
    layer: Layer, rows: Any, given: Arguments, saves: tuple[bool, bool]
) -> tuple[Arguments, list[Any]]:
    """What it saves of an operand is the copy in which K is not the last axis."""
    used, saved = [], []
    for place, array in enumerate([given.x, *given.weights]):
        transposed, save = layer.has_k_first[place > 0], saves[place > 0]
        needed = (False, True) if save else (transposed,)
        copies = layer.quantize(rows, "w" if place else "x", array, *needed)
        used.append(copies[transposed])
        saved.append(copies[not transposed] if save else None)
    return Arguments(used[0], used[1:], given.inputs), saved


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(layer: Layer, rows: Any, given: Arguments) -> list[jax.Array]:
    return layer.multiply(rows, layer.outputs, _quantized(layer, rows, given, (False, False))[0])


class _Saved(NamedTuple):
    rows: Any
    of_x: Sequence[Any]
    """For each weight, x's copy, or None if that weight has no gradient."""
    of_weights: Sequence[Any]
    """Each is None if x has no gradient."""
    pull_back: Any
    """From the results' cotangents to a dict of those of the pre-activations and the inputs."""
    no_inputs: Sequence[None]
    """Keeps their number."""


def _forward(layer: Layer, rows: Any, traced: Arguments) -> tuple[list[jax.Array], _Saved]:
    rows, given = jax.custom_derivatives.custom_vjp_primal_tree_values((rows, traced))
    are_moving = [w.perturbed for w in traced.weights]
    quantized, (x, *weights) = _quantized(layer, rows, given, (any(are_moving), traced.x.perturbed))
    of_x = [x if is_moving else None for is_moving in are_moving]
    saved = _Saved(rows, of_x, weights, None, [None] * len(given.inputs))
    if layer.outputs == NO_EPILOGUE:
        return layer.multiply(rows, layer.outputs, quantized), saved
    # Those that the derivative does not read are dropped as dead code.
    own, accumulators = [x.primal for x in layer.outputs], PREACTIVATIONS[: len(weights)]
    outputs = (*own, *(x for x in accumulators if x not in own))
    results = layer.multiply(rows, outputs, quantized)
    arguments = [*(results[outputs.index(x)] for x in accumulators), *given.inputs]
    moving = [traced.x.perturbed or x for x in are_moving] + [x.perturbed for x in traced.inputs]
    chosen = [i for i, is_moving in enumerate(moving) if is_moving]
    apply = jax.checkpoint(layer.apply, prevent_cse=False)
    of_moving = of_chosen(functools.partial(apply, rows), arguments, chosen)
    _, pull_back = jax.vjp(lambda x: of_moving(*x.values()), {i: arguments[i] for i in chosen})
    return results[: len(own)], saved._replace(pull_back=pull_back)


def _backward(layer: Layer, saved: _Saved, cotangents: Sequence[Any]) -> tuple[Any, Any]:
    rows, pull_back = saved.rows, saved.pull_back
    if all(isinstance(x, SymbolicZero) for x in cotangents):
        return None, None
    given = [ad.zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x for x in cotangents]
    (found,) = pull_back(given) if pull_back else (dict(enumerate(given)),)
    written = [
        dtype if role.gradient_dtype is None else role.gradient_dtype
        for role, dtype in zip(layer.recipe, layer.dtypes, strict=False)
    ]
    # x's gradient is w times the cotangent, and w's is x times the transposed cotangent.
    for_x, of_weights = [], []
    for place, others in enumerate(zip(saved.of_weights, saved.of_x, strict=True)):
        needed = [is_for_w for is_for_w in (False, True) if others[is_for_w] is not None]
        copies = layer.quantize(rows, "cotangent", found[place], *needed) if needed else {}
        pairs = {x: (copies[x], others[x])[:: -1 if layer.has_k_first[x] else 1] for x in needed}
        for_x += [pairs[False]] if False in pairs else []
        of_w = layer.gradient_of_w(rows, pairs[True], written[1]) if True in pairs else None
        of_weights.append(None if of_w is None else of_w.astype(layer.dtypes[1]))
    of_x = layer.gradient_of_x(rows, for_x, written[0]).astype(layer.dtypes[0]) if for_x else None
    of_inputs = [found.get(i) for i, _ in enumerate(saved.no_inputs, len(of_weights))]
    return None, Arguments(of_x, of_weights, of_inputs)


_multiply.defvjp(_forward, _backward, symbolic_zeros=True)


# Outside jit, shard_map cannot run a rule that takes symbolic zeros.
@functools.partial(jax.jit, static_argnums=0, inline=True)
def _run(layer: Layer, rows: Any, given: Arguments) -> list[jax.Array]:
    x, weights, inputs = given
    checked = ([reverse_only(y) for y in arrays] for arrays in (weights, inputs))
    return _multiply(layer, rows, Arguments(reverse_only(x), *checked))
