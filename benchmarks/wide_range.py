"""Data that reaches f32's subnormal values. NumPy makes it in float64, since XLA may flush them."""

import functools
from collections.abc import Callable

import numpy as np

Pair = tuple[np.ndarray, np.ndarray]

_KERNEL_WIDTH, _HEAT_WIDTH, _HALF_BAND = 82, 32, 64
_JITTER = 1e-3


def _normal(m: int, n: int, k: int) -> Pair:
    generator = np.random.default_rng(0)
    return generator.standard_normal((m, k)), generator.standard_normal((k, n))


def _tiny(m: int, n: int, k: int) -> Pair:
    a, b = _normal(m, n, k)
    return np.ldexp(a, -60), np.ldexp(b, -60)


def _badly_scaled(largest_exponent: int, m: int, n: int, k: int) -> Pair:
    exponents = np.random.default_rng(1).integers(-largest_exponent, largest_exponent + 1, k)
    a, b = _normal(m, n, k)
    return np.ldexp(a, exponents), np.ldexp(b, -exponents[:, None])


def _by_distance(profile: np.ndarray, rows: int, columns: int) -> np.ndarray:
    return profile[abs(np.arange(rows)[:, None] - np.arange(columns))]


def _squared(profile_of: Callable[[np.ndarray], np.ndarray], m: int, n: int, k: int) -> Pair:
    """Both operands are one function of the distance from the diagonal."""
    profile = profile_of(np.arange(max(m, n, k)))
    return _by_distance(profile, m, k), _by_distance(profile, k, n)


def _gaussian(distances: np.ndarray, width: float = _KERNEL_WIDTH) -> np.ndarray:
    return np.exp(-0.5 * (distances / width) ** 2)


def _periodic_heat(distances: np.ndarray) -> np.ndarray:
    """On a ring, so the far corners are as large as the diagonal."""
    weights = _gaussian(np.minimum(distances, len(distances) - distances), _HEAT_WIDTH)
    return weights / weights.sum()


def _banded(m: int, n: int, k: int) -> Pair:
    (a, b), bands = _normal(m, n, k), _squared(lambda d: d <= _HALF_BAND, m, n, k)
    return np.where(bands[0], a, 0), np.where(bands[1], b, 0)


def _cholesky(m: int, n: int, k: int) -> Pair:
    size = max(m, n, k)
    kernel = _by_distance(_gaussian(np.arange(size)), size, size)
    factor = np.linalg.cholesky(kernel + _JITTER * np.eye(size))
    return factor[:m, :k], factor[:n, :k].T


# Each takes M, N and K, and gives a[M, K] and b[K, N].
WIDE_RANGE: dict[str, Callable[[int, int, int], Pair]] = {
    "decaying": functools.partial(_squared, lambda d: 0.9**d),
    "gaussian-kernel": functools.partial(_squared, _gaussian),
    "slowly-decaying": functools.partial(_squared, lambda d: 2.0 ** (-100 * d / len(d))),
    "banded": _banded,
    "cholesky": _cholesky,
    "periodic-heat": functools.partial(_squared, _periodic_heat),
    "tiny": _tiny,
    "badly-scaled-60": functools.partial(_badly_scaled, 60),
    "full-range": functools.partial(_badly_scaled, 120),
}
