"""Derivatives of a factorisation and of a solve, which are more solves and products."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_nuvec.ops.base.contraction import Contraction
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.dot.primitive import multiply
from jax_nuvec.ops.dot.reference import Product
from jax_nuvec.ops.linalg.primitive import cholesky, cholesky_p, solve, solve_p
from jax_nuvec.ops.linalg.reference import Cholesky, Solve, options_on_fall_back
from jax_nuvec.runtime.device import device_to_plan_for

# Before this, JAX's own rule read the tangent of both triangles, and took it to be Hermitian.
_JAX_READS_ONE_TRIANGLE = jax.__version_info__ >= (0, 11, 2)
_WORKSPACE_SHARE, _LEAST_WORKSPACE_BYTES = 7 / 8, 64_000_000


def options_for_product(options: Options, triangle: Any) -> Options:
    """For a derivative's product by a triangle. XLA's solves beside it need a copy of that."""
    size = math.prod(triangle.shape) * triangle.dtype.itemsize
    if jax.export.is_symbolic_dim(size) or size <= _LEAST_WORKSPACE_BYTES:
        return options
    device = device_to_plan_for(options.target, exporting=False)
    limit = min(int(_WORKSPACE_SHARE * size), device.workspace_limit(options.max_workspace_bytes))
    return replace(options, max_workspace_bytes=limit)


def _matmul(how: Cholesky | Solve, triangle: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    batch = tuple(range(a.ndim - 2))
    numbers = ((a.ndim - 1,), (b.ndim - 2,)), (batch, batch)
    labels = Contraction.from_dimension_numbers(a.ndim, b.ndim, numbers)
    precision = lax.Precision.HIGHEST, lax.Precision.HIGHEST
    options = options_for_product(options_on_fall_back(how), triangle)
    product = Product(labels, precision, a.dtype, None, options, is_optional=how.is_optional)
    return multiply(product, a, b)


def _diagonal(x: jax.Array) -> jax.Array:
    """With zeros around it."""
    return jnp.triu(jnp.tril(x))


def _cholesky_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, how: Cholesky) -> Any:
    """With A = L Lᴴ, L⁻¹ dA L⁻ᴴ is L⁻¹ dL plus its own conjugate transpose."""
    factor, (tangent,) = cholesky(how, *primals), tangents
    if _JAX_READS_ONE_TRIANGLE or not how.is_optional:
        below = jnp.tril(tangent, -1)
        tangent = below + below.mT.conj() + _diagonal(tangent).real.astype(tangent.dtype)
    from_left = Solve(how.options, how.is_optional)
    from_right = replace(from_left, left_side=False, transpose_a=True, conjugate_a=True)
    both = solve(from_left, factor, solve(from_right, factor, tangent))
    return factor, _matmul(how, factor, factor, jnp.tril(both, -1) + _diagonal(both) / 2)


def _solve_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, how: Solve) -> Any:
    """One more solve: A dX = dB - dA X."""
    (b, a), (of_b, of_a) = primals, tangents
    x = solve(how, a, b)
    if not isinstance(of_a, ad.Zero):
        skipped = int(how.unit_diagonal)
        of_a = jnp.tril(of_a, -skipped) if how.lower else jnp.triu(of_a, skipped)
        of_a = of_a.mT if how.transpose_a else of_a
        of_a = of_a.conj() if how.conjugate_a else of_a
        change = _matmul(how, a, *((of_a, -x) if how.left_side else (-x, of_a)))
        of_b = change if isinstance(of_b, ad.Zero) else of_b + change
    return x, solve(how, a, of_b)


def _solve_transpose(cotangent: Any, _: Any, a: jax.Array, *, how: Solve) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    return [solve(replace(how, transpose_a=not how.transpose_a), a, cotangent), None]


ad.primitive_jvps[cholesky_p] = _cholesky_jvp
ad.primitive_jvps[solve_p] = _solve_jvp
ad.primitive_transposes[solve_p] = _solve_transpose
