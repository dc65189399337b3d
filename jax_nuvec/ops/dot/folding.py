"""Folds the axes of a contraction into batch × M × N × K, copying as few bytes as possible."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jax_nuvec.gemm.matrix import ITEM_BYTES, Matrix
from jax_nuvec.gemm.problem import MAX_BATCH_AXES
from jax_nuvec.jaxprs.views import dense_strides
from jax_nuvec.ops.base.contraction import Contraction, Labels

_A, _B, _RESULT = range(3)


class Array(NamedTuple):
    dtype: str
    strides: Mapping[int, int]
    """By label."""
    conjugated: bool = False

    @classmethod
    def dense(cls, dtype: str, order: Sequence[int], sizes: Mapping[int, int]) -> "Array":
        return cls(dtype, dict(zip(order, dense_strides([sizes[x] for x in order]), strict=True)))


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """In a, b, the result and each input."""


class Folded(NamedTuple):
    matrix: Matrix
    copy: Labels | None
    """The order of axes in which XLA must lay the array out; None to use it where it lies."""


class Folding(NamedTuple):
    batch: tuple[int, ...]
    a: Folded
    b: Folded
    result: Folded
    inputs: tuple[Folded, ...]


def _merged(
    labels: Iterable[int], sizes: Mapping[int, int], arrays: Sequence[Array]
) -> list[_Axis]:
    """Joins the axes that continue each other in every array."""
    axes = [
        _Axis(sizes[label], tuple(array.strides.get(label, 0) for array in arrays))
        for label in labels
        if sizes[label] > 1
    ]
    merged: list[_Axis] = []
    for axis in sorted(axes, key=lambda axis: (axis.strides[_RESULT], axis.strides[_A])):
        if merged and axis.strides == tuple(merged[-1].size * s for s in merged[-1].strides):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    return merged


def _take_own_axis(axes: list[_Axis], own: int, other: int, unit: _Axis) -> _Axis:
    """Removes and returns M or N: of the axes of one operand alone, the contiguous or longest."""
    free = [axis for axis in axes if axis.strides[own] and not axis.strides[other]]
    if not free:
        return unit
    chosen = max(free, key=lambda x: (x.strides[own] == 1, x.strides[_RESULT] == 1, x.size))
    axes.remove(chosen)
    return chosen


def _try_folding(
    contraction: Contraction,
    sizes: Mapping[int, int],
    arrays: Sequence[Array],
    copies: tuple[Labels | None, ...],
) -> Folding | None:
    unit = _Axis(1, (0,) * len(arrays))
    k, *more_summed = _merged(contraction.summed, sizes, arrays) or [unit]
    batch = _merged(contraction.result, sizes, arrays)
    m, n = _take_own_axis(batch, _A, _B, unit), _take_own_axis(batch, _B, _A, unit)
    if more_summed or len(batch) > MAX_BATCH_AXES:
        return None
    batch = batch or [unit]
    spans = [(m, k), (n, k), *[(m, n)] * (len(arrays) - 2)]
    matrices = tuple(
        Matrix(
            array.dtype,
            rows.size,
            columns.size,
            rows.strides[i],
            columns.strides[i],
            tuple(axis.strides[i] for axis in batch),
            conjugated=array.conjugated,
        )
        for i, (array, (rows, columns)) in enumerate(zip(arrays, spans, strict=True))
    )
    for matrix in matrices[: _RESULT + 1]:
        if matrix.rows * matrix.columns > 1 and 1 not in (matrix.row_stride, matrix.column_stride):
            return None
    a, b, result, *inputs = map(Folded, matrices, copies)
    return Folding(tuple(axis.size for axis in batch), a, b, result, tuple(inputs))


def fold(
    contraction: Contraction,
    sizes: Mapping[int, int],
    arrays: Sequence[Array],
    *,
    batch_invariant: bool,
) -> Folding:
    """`arrays` are a, b, the result and the inputs. Copying them all always works."""
    own_labels = contraction.a, contraction.b, *[contraction.result] * (len(arrays) - 2)
    copied_bytes = [
        math.prod(sizes[label] for label in labels) * ITEM_BYTES[array.dtype]
        for labels, array in zip(own_labels, arrays, strict=True)
    ]
    # A copy orders its summed axes as the larger operand does, so that this one is least likely
    # to need copying too. For batch invariance the order must not depend on the sizes.
    leader = arrays[_B if batch_invariant or copied_bytes[_B] > copied_bytes[_A] else _A]
    summed = tuple(sorted(contraction.summed, key=lambda label: -leader.strides[label]))
    orders = [
        contraction.batch + contraction.a_only + summed,
        contraction.batch + contraction.b_only + summed,
        *[contraction.dot_order] * (len(arrays) - 2),
    ]

    # An operand that is broadcast along an axis of its own has no matrix for a kernel to read.
    must_copy = [
        any(sizes[x] > 1 and not arrays[i].strides[x] for x in orders[i][len(contraction.batch) :])
        for i in (_A, _B)
    ]
    options = [[True] if must else [False, True] for must in must_copy]
    choices = itertools.product(*options, *[[False, True]] * (len(arrays) - 2))
    for choice in sorted(choices, key=lambda choice: sum(itertools.compress(copied_bytes, choice))):
        copies = tuple(
            order if copied else None for order, copied in zip(orders, choice, strict=True)
        )
        laid_out = [
            x if order is None else Array.dense(x.dtype, order, sizes)
            for x, order in zip(arrays, copies, strict=True)
        ]
        if folding := _try_folding(contraction, sizes, laid_out, copies):
            return folding
    raise AssertionError("dense copies always fold")
