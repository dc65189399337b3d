"""Matrices to factor and to solve by, and backward errors in float64."""

import functools

import numpy as np
from checks import F32_SUM, assert_close, f32, normal, widened

from jax_nuvec.ops.linalg import recursion, updates

EPSILON = 2.0**-24


def hermitian(x):
    return (x + x.conj().mT) / 2


def positive_definite(rng, *shape, dtype=f32):
    """Its condition number is about 10. The last size is its order."""
    x = widened(normal(rng, (*shape, shape[-1]), dtype))
    return hermitian(x @ x.conj().mT / shape[-1] + np.eye(shape[-1]) / 2).astype(dtype)


def conditioned(rng, n, condition, dtype=f32):
    basis, _ = np.linalg.qr(widened(normal(rng, (n, n), dtype)))
    return hermitian(basis * np.geomspace(1, 1 / condition, n) @ basis.conj().T).astype(dtype)


def kernel_matrix(rng, n, jitter):
    x = rng.uniform(0, 10, (n, 2))
    return (np.exp(-np.square(x[:, None] - x).sum(-1) / 2) + jitter * np.eye(n)).astype(f32)


def badly_scaled(rng, a, spread=30):
    scales = np.exp2(rng.uniform(-spread, spread, a.shape[-1]))
    return (scales[:, None] * widened(a) * scales).astype(a.dtype)


def triangle(rng, *shape, dtype=f32):
    """Either triangle of it is well conditioned, with its own diagonal or with ones."""
    n = shape[-1]
    diagonal = normal(rng, shape, dtype)[..., None]
    rest = normal(rng, (*shape, n), dtype) / (2 * n**0.5)
    return np.where(np.eye(n, dtype=bool), diagonal + diagonal / abs(diagonal), rest).astype(dtype)


def only(a, *, lower=True, unit_diagonal=False):
    """With NaN in all that must not be read."""
    kept = np.tri(a.shape[-1], k=-int(unit_diagonal), dtype=bool)
    return np.where(kept if lower else kept.T, a, np.nan).astype(a.dtype)


def as_applied(a, *, lower=True, transpose_a=False, conjugate_a=False, unit_diagonal=False):
    a = np.tril(widened(a)) if lower else np.triu(widened(a))
    a = np.where(np.eye(a.shape[-1], dtype=bool) & unit_diagonal, 1, a)
    a = a.mT if transpose_a else a
    return a.conj() if conjugate_a else a


def factor_residual(factor, a):
    """And the size of the terms behind each element."""
    factor = widened(factor)
    return np.tril(factor @ factor.conj().mT - widened(a)), abs(factor) @ abs(factor).mT


def solve_residual(x, a, b, *, left_side=True, **how):
    a, x = as_applied(a, **how), widened(x)
    first, second = (a, x) if left_side else (x, a)
    return first @ second - widened(b), abs(first) @ abs(second)


def assert_small(residual, size):
    assert_close(residual, np.zeros(residual.shape), size, F32_SUM)


def assert_factors(factor, a):
    assert (factor.shape, factor.dtype) == (a.shape, a.dtype)
    assert not np.triu(factor, 1).any()
    diagonal = np.diagonal(factor, 0, -2, -1)
    assert (diagonal.real > 0).all()
    assert not diagonal.imag.any()
    assert_small(*factor_residual(factor, a))


def assert_solves(x, a, b, **how):
    assert (x.shape, x.dtype) == (b.shape, b.dtype)
    assert_small(*solve_residual(x, a, b, **how))


def plan_products_by(candidates, monkeypatch):
    """Has a system's products take their plans from this stand-in for the planner's function."""
    monkeypatch.setattr(updates, "candidates", candidates)
    monkeypatch.setattr(recursion, "steps_of", functools.cache(recursion.steps_of.__wrapped__))
