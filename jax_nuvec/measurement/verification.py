"""Measures a product's error against float64 NumPy, on a sample of its matrices and rows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

_FEWEST_ROWS, _FEWEST_MATRICES = 64, 4
_ELEMENTS_PER_MATRIX, _ELEMENTS = 2**12, 2**16
# How much of K is held in float64 at a time.
_DEPTH = 2**14
_F32 = np.finfo(np.float32)


class Errors(NamedTuple):
    frobenius: float
    """Relative, over the finite elements."""
    worst: float
    """The largest error of an element, as a fraction of its place in |a| @ |b|.

    What f32 itself may lose of terms that underflow does not count."""
    misplaced: int
    """Elements that should be an infinity or NaN and are something else, or the reverse."""


def _sample(size: int, count: int) -> np.ndarray:
    """The first and the last index, and random ones, which no tile size keeps in step with."""
    if size <= count:
        return np.arange(size)
    inner = np.random.default_rng(0).choice(size - 2, count - 2, replace=False) + 1
    return np.array([0, *np.sort(inner), size - 1])


def _as_batch(array: Any) -> np.ndarray:
    host = np.asarray(array)
    return host if host.ndim == 3 else host[None]


def _widened(array: np.ndarray, flushes_subnormals: bool = False) -> np.ndarray:
    wide = array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)
    return np.where(np.abs(wide) < _F32.tiny, 0, wide) if flushes_subnormals else wide


class Reference:
    """`alpha * a @ b + bias` in float64, for two matrices or two equally long stacks of them.

    `flushes_subnormals` is for a device that takes them for zero, as XLA's CPU does.
    """

    _underflow = 0.0

    def __init__(
        self,
        a: Any,
        b: Any,
        bias: Any = 0.0,
        alpha: float = 1.0,
        *,
        flushes_subnormals: bool = False,
    ) -> None:
        a, b = _as_batch(a), _as_batch(b)
        (batch, m, k), n = a.shape, b.shape[-1]
        rows = _sample(m, max(_FEWEST_ROWS, _ELEMENTS_PER_MATRIX // n))
        matrices = _sample(batch, max(_FEWEST_MATRICES, _ELEMENTS // (len(rows) * n)))
        self._index = np.ix_(matrices, rows)
        # Below the smallest normal number, rounding errors stop shrinking with the value.
        smallest = float(jnp.finfo(a.dtype).tiny)
        # Each term that underflows in f32 may be off by a step of the smallest numbers.
        self._underflow = k * float(_F32.tiny if flushes_subnormals else _F32.smallest_subnormal)
        a = a[self._index]
        total = magnitudes = np.zeros((len(matrices), len(rows), n))
        with np.errstate(all="ignore"):
            for part in (slice(start, start + _DEPTH) for start in range(0, k, _DEPTH)):
                x, y = (_widened(z, flushes_subnormals) for z in (a[..., part], b[matrices, part]))
                total, magnitudes = total + x @ y, magnitudes + abs(x) @ abs(y)
            self._exact = alpha * total + bias
            self._scale = np.maximum(abs(alpha) * magnitudes + abs(bias), smallest)

    def errors(self, result: Any) -> Errors:
        found, exact = _widened(_as_batch(result)[self._index]), self._exact
        finite = np.isfinite(found) & np.isfinite(exact)
        alike = (found == exact) | (np.isnan(found) & np.isnan(exact))
        difference = abs(found[finite] - exact[finite])
        return Errors(
            float(np.linalg.norm(difference) / (np.linalg.norm(exact[finite]) or 1.0)),
            float(np.max((difference - self._underflow) / self._scale[finite], initial=0.0)),
            int(np.count_nonzero(~finite & ~alike)),
        )
