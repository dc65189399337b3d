"""A product's parameters and operands, and its definition in plain lax."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from jax_nuvec.epilogue.evaluation import Epilogue
from jax_nuvec.epilogue.formula import Argument, is_heavy
from jax_nuvec.epilogue.translation import FLOATS
from jax_nuvec.gemm.problem import Symmetry
from jax_nuvec.ops.base.contraction import Contraction, Labels, positions
from jax_nuvec.ops.base.precision import (
    Precision,
    accumulator_dtype,
    in_common_dtype,
    precision_for_lax,
)
from jax_nuvec.ops.base.settings import Options

T = TypeVar("T")

NO_EPILOGUE = (Epilogue(),)
# The accumulators of b and of the gate, as they are.
PREACTIVATIONS = Epilogue((Argument(0),)), Epilogue((Argument(1),))


class Operands(NamedTuple, Generic[T]):
    """A product's operands by name, or something about each of them."""

    a: T
    weights: tuple[T, ...]
    """`b`, and then the gate if there is one. Each has accumulators of its own."""
    inputs: tuple[T, ...]
    """The epilogue's. They have the result's rank, and broadcast to it."""

    @property
    def b(self) -> T:
        return self.weights[0]

    @property
    def flat(self) -> tuple[T, ...]:
        """As the primitive and the custom call take them."""
        return self.a, *self.weights, *self.inputs


@dataclass(frozen=True)
class Product:
    contraction: Contraction
    precision: Precision
    dtype: np.dtype
    """The result's. With complex operands, a real one takes the real part, and has no epilogue."""
    out_sharding: NamedSharding | None
    options: Options
    weak_type: bool = False
    outputs: tuple[Epilogue, ...] = NO_EPILOGUE
    """The epilogue, and then saved pre-activations or other results. All have `dtype`."""
    unfused_dtype: np.dtype | None = None
    """What the product would be without its epilogue, if not `dtype`. Its derivatives are too."""
    why_unfused: str | None = None
    """Why XLA applies an epilogue that the caller asked to fuse."""
    is_optional: bool = False
    """Whether it stands for a `lax.dot_general`, to which it returns where no kernel gains."""
    has_gate: bool = False
    """Whether a second weight follows `b`. Its accumulator is the epilogue's first input."""
    needs_preactivations: bool = False
    """Whether its derivatives always start from saved pre-activations, and fuse no epilogue."""
    pair_axis: int | None = None
    """If one array is both `b` and the gate: the axis of size 2, with no label, that holds them."""
    stacks_pair: bool = False
    """Whether the first two outputs are one result, stacked before their last axis."""
    has_names: bool = False
    """Whether the epilogue's definition names a value, which a checkpoint's policy must see."""
    symmetry: Symmetry | None = None
    """Between a's one free axis and b's, if known. The lowering finds `x @ x.T` by itself."""

    @property
    def epilogue(self) -> Epilogue:
        return self.outputs[0]

    @property
    def saved(self) -> tuple[Epilogue, ...]:
        """The outputs after the first, if they are the pre-activations."""
        return self.outputs[1:] if self.outputs[1:] == PREACTIVATIONS[: 1 + self.has_gate] else ()

    @property
    def is_forked(self) -> bool:
        """Whether it has any other outputs after the first."""
        return len(self.outputs) > 1 and not self.saved

    @property
    def has_pair(self) -> bool:
        """Whether two weights, or two results, are the halves of one array."""
        return self.pair_axis is not None or self.stacks_pair

    @property
    def is_compound(self) -> bool:
        """Whether it is several plainer products wherever one kernel cannot run it."""
        return self.has_gate or len(self.outputs) > 1

    @property
    def has_heavy_epilogue(self) -> bool:
        return any(is_heavy(x.formula) for x in self.outputs)

    @property
    def tangent_dtype(self) -> np.dtype:
        return self.dtype if self.unfused_dtype is None else self.unfused_dtype

    @property
    def may_return_to_xla(self) -> bool:
        return self.is_optional and not self.options.insists_on_kernel

    @property
    def primal(self) -> Self:
        """Compares by value, but must not be differentiated."""
        return replace(self, outputs=tuple(output.primal for output in self.outputs))

    def named(self, operands: Sequence[T]) -> Operands[T]:
        first_input = 3 if self.has_gate else 2
        return Operands(operands[0], tuple(operands[1:first_input]), tuple(operands[first_input:]))

    def sizes(self, a: Sequence[int], b: Sequence[int]) -> dict[int, int]:
        """By label, given the operands' shapes."""
        return self.contraction.sizes(a, [n for axis, n in enumerate(b) if axis != self.pair_axis])

    def gated(self) -> Self:
        return replace(self, has_gate=True, needs_preactivations=True)

    def saving_preactivations(self) -> Self:
        saved = PREACTIVATIONS if self.has_gate else PREACTIVATIONS[:1]
        return replace(self, outputs=(self.epilogue, *saved), needs_preactivations=True)

    def plain(self, outputs: tuple[Epilogue, ...] = NO_EPILOGUE) -> Self:
        """Of `a` and `b` alone."""
        alone = replace(self, has_gate=False, pair_axis=None, needs_preactivations=False)
        return replace(alone, outputs=outputs, stacks_pair=False, has_names=False, weak_type=False)

    def bare(self, operand_dtype: np.dtype) -> Self:
        """Gives the accumulator as an epilogue in XLA takes it."""
        narrow = self.tangent_dtype
        dtype = narrow if self.is_optional else accumulator_dtype(operand_dtype, self.dtype)
        return replace(self.plain(), dtype=dtype, unfused_dtype=narrow)

    def __str__(self) -> str:
        a, b, result = ("".join(chr(ord("a") + i) for i in labels) for labels in self.contraction)
        traits = ["gated"] if self.has_gate else []
        traits += ["saving"] if self.saved else ["forked"] if self.is_forked else []
        words = f"{a},{b}->{result}", *self.epilogue.primitives, *traits, str(self.precision)
        return " ".join(words)


def _permuted(sharding: NamedSharding | None, order: Labels) -> NamedSharding | None:
    if sharding is None or len(sharding.spec) > len(order):
        return sharding
    padded = *sharding.spec.partitions, *[None] * len(order)
    return sharding.update(spec=sharding.spec.update(partitions=[padded[axis] for axis in order]))


def _by_parts(dot: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
    """lax casts complex operands to an algorithm's real type, which drops the imaginary parts."""
    real = dot(a.real, b.real) - dot(a.imag, b.imag)
    return lax.complex(real, dot(a.real, b.imag) + dot(a.imag, b.real))


def reference(a: jax.Array, b: jax.Array, *inputs: jax.Array, product: Product) -> jax.Array:
    """For a product that is not compound."""
    # One that stands for a `lax.dot_general` returns to it with the operands that it had.
    if not (product.is_optional and {a.dtype, b.dtype} <= set(FLOATS)):
        a, b = in_common_dtype(a, b, product.dtype)
    if jnp.iscomplexobj(a) and jnp.issubdtype(product.dtype, jnp.floating):
        return lax.real(reference(a, b, product=replace(product, dtype=a.dtype)))
    contraction = product.contraction
    dot_order, result = contraction.dot_order, contraction.result
    # Asked for another float, lax may round the operands to it in place of the result.
    changes_float = a.dtype != product.dtype and all(
        jnp.issubdtype(x, jnp.floating) for x in (a.dtype, product.dtype)
    )
    is_rounded_later = product.is_optional or changes_float or not product.epilogue.is_identity
    dtype = product.bare(a.dtype).dtype if is_rounded_later else product.dtype
    # XLA's GPU back end has no product from integers to floats or from real to complex, and in
    # jax 0.11.2 it doubles some int8 products that are summed in int32.
    kinds = jnp.inexact, jnp.complexfloating
    changes_kind = any(jnp.issubdtype(dtype, x) and not jnp.issubdtype(a.dtype, x) for x in kinds)
    if changes_kind or a.dtype == jnp.int8:
        a, b = a.astype(dtype), b.astype(dtype)
    precision = (
        product.precision if product.is_optional else precision_for_lax(product.precision, a.dtype)
    )
    dot = functools.partial(
        lax.dot_general,
        dimension_numbers=contraction.dimension_numbers,
        precision=precision,
        out_sharding=_permuted(product.out_sharding, positions(dot_order, result)),
    )
    if jnp.iscomplexobj(a) and isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        acc = _by_parts(dot, a, b).astype(dtype)
    else:
        acc = dot(a, b, preferred_element_type=dtype)
    acc = lax.transpose(acc, positions(result, dot_order))
    return product.epilogue.apply(acc, *inputs).astype(product.dtype)
