"""Lets an FP8 product's epilogue quantise or measure its results, for the passes that read them.

The two are equations of their own, often of two calls, so they meet only as they are lowered. The
product then hands what it has written to each quantisation.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jax_nuvec.gemm.backends.cublaslt import ALIGNMENT, Granularity
from jax_nuvec.gemm.matrix import Matrix, Scales
from jax_nuvec.gemm.problem import Problem, Quantized
from jax_nuvec.jaxprs.views import dense_strides
from jax_nuvec.ops.base.lowering import Lowering
from jax_nuvec.ops.base.precision import FP8_DTYPES
from jax_nuvec.ops.fp8.quantize.kernel import QuantizePlan
from jax_nuvec.ops.fp8.quantize.lowering import Handed, plan_of
from jax_nuvec.ops.fp8.quantize.primitive import quantize_p
from jax_nuvec.runtime import surroundings
from jax_nuvec.runtime.surroundings import Level


class _Reader(NamedTuple):
    level: Level
    eqn: Any
    plan: QuantizePlan

    @property
    def format(self) -> str:
        """Of what the epilogue writes. A scale that spans K needs every block's maximum first."""
        return "f32" if self.plan.granularity.spans_k else self.plan.format

    @property
    def copies(self) -> tuple[bool, ...]:
        """Those that it is handed. Either one has a tensor's maximum."""
        is_tensor = self.plan.granularity is Granularity.TENSOR
        return tuple(x and not is_tensor for x in self.plan.copies)


def _as_reader(level: Level, eqn: Any, problem: Problem, has_whole_blocks: bool) -> _Reader | None:
    if eqn is None or eqn.primitive is not quantize_p or len(eqn.invars) > 1:
        return None
    # A pass on the host is lowered through lax, which takes nothing that it is handed.
    if getattr(eqn.ctx, "compute_type", None) == "device_host":
        return None
    reader = _Reader(level, eqn, plan := plan_of(eqn.invars[0].aval, eqn.params["how"]))
    matrices = 1 if problem.is_ragged_in_m else problem.matrices
    is_alike = (plan.matrices, plan.rows, plan.columns) == (matrices, problem.m, problem.n)
    cuts_blocks = problem.is_ragged_in_m and not has_whole_blocks and any(reader.copies)
    fits = is_alike and not cuts_blocks and plan.granularity is not Granularity.TILE
    return reader if fits and eqn.invars[0].aval.shape[-1] == problem.n else None


def _copy(reader: _Reader, is_transposed: bool) -> tuple[Matrix, list[jax.ShapeDtypeStruct]]:
    """With the types of its buffers."""
    plan = replace(reader.plan, granularity=Granularity.STRIP, matrices_per_scale=1)
    of_values, of_scales = plan.values_shape(is_transposed), plan.scales_shape(is_transposed)

    def matrix(dtype: str, shape: tuple[int, int, int]) -> Matrix:
        between, *strides = dense_strides(shape)
        return Matrix(dtype, shape[1], shape[2], strides[0], strides[1], (between,))

    scales, likes = (
        matrix("f32", of_scales).transposed,
        [jax.ShapeDtypeStruct(of_scales, np.float32)],
    )
    if reader.format == "f32":
        return scales, likes
    values = replace(matrix(reader.format, of_values), scales=Scales(scales))
    return values, [jax.ShapeDtypeStruct(of_values, FP8_DTYPES[reader.format]), *likes]


class _Result(NamedTuple):
    readers: list[_Reader]
    is_stored: bool

    @property
    def copies(self) -> dict[bool, tuple[Matrix, list[jax.ShapeDtypeStruct]]]:
        wanted = sorted({x for reader in self.readers for x in reader.copies})
        return {x: _copy(self.readers[0], x) for x in wanted}


class Absorption(NamedTuple):
    """Of the quantisations that read the results of the product that is being lowered."""

    results: list[_Result]
    """One for each of the problem's outputs."""

    @classmethod
    def of(cls, lowering: Lowering[Any], problem: Problem, has_whole_blocks: bool) -> Self | None:
        levels = surroundings.levels_of(lowering.ctx)
        if not levels or problem.n % ALIGNMENT or problem.result.item_bytes != 2:
            return None
        found = [
            [
                _as_reader(*x, problem, has_whole_blocks)
                for x in surroundings.readers_in_order(var, levels)
            ]
            for var in levels[0].eqn.outvars[: len(problem.outputs)]
        ]
        if (first := next(filter(None, itertools.chain(*found)), None)) is None:
            return None
        results = []
        for readers in found:
            taken = [x for x in readers if x and x.format == first.format]
            is_replaced = 0 < len(taken) == len(readers) and first.format != "f32"
            results.append(_Result(taken, not is_replaced))
        return cls(results)

    def applied_to(self, problem: Problem) -> Problem:
        pairs = list(zip(problem.outputs, self.results, strict=True))
        quantized = []
        for output, result in pairs:
            if copies := {x: matrix for x, (matrix, _) in result.copies.items()}:
                how = output.expression, output.matrix.dtype
                quantized.append(Quantized(copies.get(False), copies.get(True), *how))
        outputs = tuple(output for output, result in pairs if result.is_stored)
        return replace(problem, outputs=outputs, quantized=tuple(quantized)).numbered()

    @property
    def likes(self) -> list[jax.ShapeDtypeStruct]:
        """Of the buffers that the kernel writes after its other results."""
        return [x for result in self.results for _, own in result.copies.values() for x in own]

    def saved_microseconds(self, problem: Problem, rates: Any) -> float:
        """`rates` is the table for passes."""
        passes = sum(bool(x.readers) for x in self.results)
        written = sum(x.size for x in self.likes if x.dtype.itemsize == 1)
        moved = passes * problem.bytes_of(problem.result) + written
        return passes * rates.repack_us + moved / rates.repack_bytes_per_us

    def with_unstored(self, written: Sequence[jax.Array], like: Any) -> Iterator[jax.Array]:
        """Zeros, which nothing reads, stand for the results that are only quantised."""
        rest = iter(written)
        for result in self.results:
            yield next(rest) if result.is_stored else jax.numpy.zeros(like.shape, like.dtype)
        yield from rest

    def hand_over(self, values: Sequence[Any]) -> None:
        """`values` are those of `likes`. `explain` has none."""
        rest = iter(values)
        for result in self.results:
            buffers = {
                is_transposed: list(zip(likes, rest, strict=False))
                for is_transposed, (_, likes) in result.copies.items()
            }
            for reader in result.readers:
                own = Handed([x for copy in reader.copies for x in buffers[copy]])
                reader.level.leave(reader.eqn, own)
