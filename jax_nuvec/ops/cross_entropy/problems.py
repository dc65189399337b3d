"""A chunk's three products, as the planner takes them."""

from dataclasses import dataclass, replace

from jax_nuvec.gemm.matrix import CACHE_LINE, ITEM_BYTES, TMA_ALIGNMENT, Matrix, ceil_div, round_up
from jax_nuvec.gemm.problem import Accuracy, Output, Problem, Reduction
from jax_nuvec.jaxprs.views import dense_strides
from jax_nuvec.ops.base.precision import JAX_DTYPES
from jax_nuvec.ops.cross_entropy.chunks import headroom
from jax_nuvec.runtime.device import Device


def span_for(device: Device) -> int:
    """The widest that a warp tile of the card's usual kernel holds."""
    return 128 if device.capabilities.has_wgmma else 64


def _matrix(dtype: str, rows: int, columns: int, pitch: int | None = None) -> Matrix:
    row_stride, column_stride = dense_strides((rows, pitch or columns))
    return Matrix(dtype, rows, columns, row_stride, column_stride, (0,))


def _broadcast(dtype: str, like: Matrix, row_stride: int = 0) -> Matrix:
    return Matrix(dtype, like.rows, like.columns, row_stride, 0, (0,))


@dataclass(frozen=True)
class Head:
    """What every chunk shares."""

    dtype: str
    features: int
    classes: int
    is_transposed: bool
    accuracy: Accuracy
    span: int

    @property
    def pitch(self) -> int:
        """Of a row of classes in our own arrays, padded so that TMA can store it."""
        return round_up(self.classes, CACHE_LINE // ITEM_BYTES[self.dtype])

    @property
    def pads_w(self) -> bool:
        """Once, where every product would otherwise repack it."""
        is_aligned = self.classes * ITEM_BYTES[self.dtype] % TMA_ALIGNMENT == 0
        return self.dtype != "f32" and not (self.is_transposed or is_aligned)

    @property
    def spans(self) -> int:
        return ceil_div(self.classes, self.span)

    @property
    def reference(self) -> str:
        """For a span whose largest logit is r0. One of -inf has exponentials of zero."""
        return "fmaxf(r0, -3.4028234e38f)"

    @property
    def has_transposed_total(self) -> bool:
        return self.is_transposed

    def _like_w(self, dtype: str, pitch: int | None = None) -> Matrix:
        """Features × classes."""
        if self.is_transposed:
            return _matrix(dtype, self.classes, self.features).transposed
        return _matrix(dtype, self.features, self.classes, pitch)

    @property
    def _w(self) -> Matrix:
        return self._like_w(self.dtype, self.pitch if self.pads_w else None)

    @property
    def _total(self) -> Matrix:
        if self.has_transposed_total:
            return _matrix("f32", self.classes, self.features).transposed
        return _matrix("f32", self.features, self.pitch)

    def _gradient(self, tokens: int) -> Matrix:
        return _matrix(self.dtype, tokens, self.classes, self.pitch)

    def logits(self, tokens: int, *, has_softcap: bool, is_stored: bool) -> Problem:
        """Its inputs are the labels' bits, and then the softcap and its reciprocal."""
        stored = _matrix(self.dtype, tokens, self.pitch)
        inputs = [_broadcast("f32", stored, int(tokens > 1))]
        logit, slope = "sum", ""
        if has_softcap:
            inputs += [_broadcast("f32", stored)] * 2
            logit = "(x1 * tanhf(sum * x2))"
            slope = f" * fmaf({logit} * x2, -({logit} * x2), 1.f)"
        exponential = f"fast_exp({logit} - {self.reference})"
        is_label = "column_index == __float_as_uint(x0)"
        of_spans = _matrix("f32", self.spans, tokens).transposed
        reductions = (
            Reduction(of_spans, logit, is_maximum=True),
            Reduction(of_spans, f"select({is_label}, 0.f, {exponential})"),
            Reduction(of_spans, f"select({is_label}, {logit}, 0.f)"),
        )
        output = Output(stored, f"{exponential}{slope} * {headroom(JAX_DTYPES[self.dtype])}f")
        return Problem(
            *((1,), _matrix(self.dtype, tokens, self.features), self._w.transposed),
            (output,) if is_stored else (),
            self.accuracy,
            tuple(inputs),
            has_heavy_epilogue=True,
            reductions=reductions,
            span=self.span,
        ).numbered()

    def _product(
        self, a: Matrix, b: Matrix, result: Matrix, expression: str, *inputs: Matrix
    ) -> Problem:
        return Problem((1,), a, b, (Output(result, expression),), self.accuracy, inputs).numbered()

    def gradient_of_x(self, tokens: int, dtype: str, *, has_factors: bool = False) -> Problem:
        """Its inputs are any factor for each token, and the scale."""
        result = _matrix(dtype, tokens, self.features)
        factors = [_broadcast("f32", result, int(tokens > 1))] if has_factors else []
        expression = "sum * x0 * x1" if has_factors else "sum * x0"
        inputs = *factors, _broadcast("f32", result)
        return self._product(self._gradient(tokens), self._w, result, expression, *inputs)

    def gradient_of_w(self, tokens: int, dtype: str | None, *, adds: bool) -> Problem:
        """Its inputs are the scale and any total. Without a `dtype`, it writes the f32 total."""
        result = self._like_w(dtype) if dtype else self._total
        a, b = _matrix(self.dtype, tokens, self.features), self._gradient(tokens)
        total = [replace(self._total, columns=result.columns)] if adds else []
        expression = "fmaf(sum, x0, x1)" if adds else "sum * x0"
        inputs = _broadcast("f32", result), *total
        return self._product(a.transposed, b.transposed, result, expression, *inputs)
