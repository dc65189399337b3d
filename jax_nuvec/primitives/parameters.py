"""Everything about a product that is known when it is traced."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from jax_nuvec.planning.plan import Tile
from jax_nuvec.primitives.contraction import Contraction

Precision = tuple[lax.Precision, lax.Precision] | lax.DotAlgorithm | lax.DotAlgorithmPreset


@dataclass(frozen=True)
class Options:
    tile: Tile | None = None
    split_k: int | None = None
    batch_invariant: bool = False
    strict: bool = False
    target: str | None = None


def sum_dtype(*dtypes: np.dtype) -> np.dtype:
    """What a product of and to these types is summed in: floats in at least f32."""
    widened = (
        np.float32 if jnp.issubdtype(x, jnp.floating) and x.itemsize < 4 else x for x in dtypes
    )
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*widened)


class Epilogue(NamedTuple):
    """`alpha * sum + beta * c`, without the parts that are not among its inputs."""

    inputs: tuple[str, ...] = ()

    def apply(self, total: jax.Array, *values: jax.Array) -> jax.Array:
        given = {name: x.astype(total.dtype) for name, x in zip(self.inputs, values, strict=True)}
        alpha, c, beta = map(given.get, ("alpha", "c", "beta"))
        if alpha is not None:
            total = alpha * total
        if c is not None and beta is not None:
            # Hiding only what 0 cannot cancel leaves beta's derivatives right at 0.
            c = beta * jnp.where((beta != 0) | jnp.isfinite(c), c, 0)
        return total if c is None else total + c

    @property
    def cuda(self) -> str:
        alpha, c, beta = (
            f"x{self.inputs.index(name)}" if name in self.inputs else ""
            for name in ("alpha", "c", "beta")
        )
        term = f"({beta} == 0 ? 0.f : {beta} * {c})" if beta else c
        return " + ".join(filter(None, [f"{alpha} * sum" if alpha else "sum", term]))


@dataclass(frozen=True)
class Product:
    contraction: Contraction
    precision: Precision
    dtype: np.dtype
    """The result's."""
    out_sharding: NamedSharding | None
    epilogue: Epilogue
    options: Options
    weak_type: bool = False

    def __str__(self) -> str:
        a, b, result = ("".join(chr(ord("a") + i) for i in labels) for labels in self.contraction)
        return f"{a},{b}->{result} {self.epilogue.cuda} {self.precision}"
