"""Cholesky factorisations and triangular solves, with their products in true f32."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_nuvec.api.arguments import as_array
from jax_nuvec.api.eager.caching import cached
from jax_nuvec.ops.base.settings import current_options
from jax_nuvec.ops.linalg import primitive
from jax_nuvec.ops.linalg.reference import Cholesky, Solve

__all__ = ["cho_solve", "cholesky", "solve_triangular"]

_TRANSPOSES: dict[Hashable, str] = {0: "N", 1: "T", 2: "C", "N": "N", "T": "T", "C": "C"}


def _inexact(*arrays: jax.Array) -> list[jax.Array]:
    dtype = jnp.result_type(*arrays)
    if not jnp.issubdtype(dtype, jnp.inexact):
        dtype = jnp.dtype("float64" if dtype.itemsize == 8 else "float32")
    return [x.astype(dtype) for x in arrays]


def _square(function: str, name: str, value: ArrayLike) -> jax.Array:
    a = as_array(function, name, value)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"{function}: {name} must have shape [..., n, n]; got {a.shape}")
    return a


@cached()
def cholesky(a: ArrayLike, *, upper: bool = False, symmetrize_input: bool = True) -> jax.Array:
    """`jax.numpy.linalg.cholesky`. A matrix that is not positive definite gives NaN.

    With `symmetrize_input=False`, only the lower triangle counts, and XLA makes no pass before.
    """
    (a,) = _inexact(_square("cholesky", "a", a))
    a = (a + a.mT.conj()) / 2 if symmetrize_input else a
    factor = primitive.cholesky(Cholesky(current_options()), a)
    return factor.mT.conj() if upper else factor


@cached()
def _solve(
    function: str, name: str, a: Any, b: Any, transposes: str, lower: bool, unit_diagonal: bool
) -> jax.Array:
    """One solve for each of BLAS's letters in `transposes`. `name` is the caller's for `a`."""
    a, b = _inexact(_square(function, name, a), as_array(function, "b", b))
    shapes = f"{name} has shape {a.shape} and b has shape {b.shape}"
    are_vectors = b.ndim == 1 or (a.ndim == b.ndim + 1 and a.shape[-1] == b.shape[-1])
    x = b[..., None] if are_vectors else b
    if x.ndim == 0 or x.shape[-2] != a.shape[-1]:
        raise ValueError(f"{function}: b must have shape [n] or [..., n, k], but {shapes}")
    try:
        jnp.broadcast_shapes(a.shape[:-2], x.shape[:-2])
    except ValueError:
        raise ValueError(f"{function}: the batch axes must broadcast, but {shapes}") from None
    for letter in transposes:
        how = Solve(
            current_options(),
            lower=lower,
            transpose_a=letter != "N",
            conjugate_a=letter == "C",
            unit_diagonal=unit_diagonal,
        )
        solve = functools.partial(primitive.solve, how)
        x = jnp.vectorize(solve, signature="(n,n),(n,k)->(n,k)")(a, x)
    return x[..., 0] if are_vectors else x


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    debug: Any = None,
    check_finite: bool = True,
) -> jax.Array:
    """`jax.scipy.linalg.solve_triangular`, which also ignores the last three arguments."""
    if not isinstance(trans, Hashable) or trans not in _TRANSPOSES:
        raise ValueError(f"solve_triangular: trans must be 0, 1, 2, 'N', 'T' or 'C'; got {trans!r}")
    letter = _TRANSPOSES[trans]
    return _solve("solve_triangular", "a", a, b, letter, bool(lower), bool(unit_diagonal))


def cho_solve(
    c_and_lower: tuple[ArrayLike, bool],
    b: ArrayLike,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> jax.Array:
    """`jax.scipy.linalg.cho_solve`, which also ignores the last two arguments."""
    if not isinstance(c_and_lower, tuple | list) or len(c_and_lower) != 2:
        raise TypeError(
            "cho_solve: the first argument must be a pair (c, lower), as in"
            f" cho_solve((cholesky(a), True), b); got {type(c_and_lower).__name__}"
        )
    c, lower = c_and_lower
    return _solve("cho_solve", "c", c, b, "NC" if lower else "CN", bool(lower), False)
