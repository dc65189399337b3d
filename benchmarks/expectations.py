"""How long a call should take, which sizes its loop, and how accurate ours must be."""

import math

from benchmarks.case import Case
from jax_nuvec.measurement.verification import Errors

# An H100's usual rates. On a slower card, bursts of small cases last longer.
_LAUNCH_SECONDS = 1e-6
_BYTES_PER_SECOND = 2.9e12
_FLOPS_PER_SECOND = {
    "fp8": 1300e12,
    "f16": 700e12,
    "bf16": 700e12,
    "tf32": 350e12,
    "3xf16": 180e12,
    "3xtf32": 100e12,
    "6xbf16": 60e12,
    "f32": 50e12,
}
# Calls that are shorter than this may be waiting for the host.
_MEASURABLE_SECONDS = 150e-6

# Rounding the result, or for TF32 truncating both operands, and a little for the sum.
_ROUNDING = {"f16": 1.25 * 2**-11, "bf16": 1.25 * 2**-8, "tf32": 1.25 * 2**-9}
# An FP8 product's result is bf16. A step also rounds its operands, at worst to e5m2 and e4m3.
_ROUNDING["fp8"] = _ROUNDING["bf16"] + 2**-9
_FP8_STEP_FROBENIUS, _FP8_STEP_WORST = 0.075, 2**-3 + 2**-4
_TRUE_F32_WORST, _TRUE_F32_FROBENIUS = 2**-18, 4e-7


def our_arithmetic(dtype: str) -> str:
    return "3xf16" if dtype == "f32" else dtype


def is_bound_by_memory(case: Case) -> bool:
    rate = _FLOPS_PER_SECOND[our_arithmetic(case.dtype)]
    return case.bytes_moved / _BYTES_PER_SECOND > case.flops / rate


def expected_seconds(case: Case, arithmetic: str, queued_seconds: float) -> float:
    """What queued calls took if they were slow enough to tell, or else a roofline's guess."""
    if queued_seconds > _MEASURABLE_SECONDS:
        return queued_seconds
    busy = max(case.bytes_moved / _BYTES_PER_SECOND, case.flops / _FLOPS_PER_SECOND[arithmetic])
    return min(_LAUNCH_SECONDS + busy, queued_seconds)


def _limits(case: Case, is_our_kernel: bool) -> Errors:
    if case.is_step and case.dtype == "fp8":
        return Errors(_FP8_STEP_FROBENIUS, _FP8_STEP_WORST, 0)
    if case.dtype in _ROUNDING:
        rounding = _ROUNDING[case.dtype]
        # In a handful of sums, cancellation can make the relative error large.
        frobenius = rounding if case.batch * case.m * case.n >= 64 else 16 * rounding
        return Errors(frobenius, rounding, 0)
    is_large = min(case.m, case.n) >= 64
    is_promised = is_large and case.k <= 2**20 and case.data in ("normal", "positive")
    frobenius = _TRUE_F32_FROBENIUS if is_promised and is_our_kernel else math.inf
    return Errors(frobenius, _TRUE_F32_WORST, 0)


def breach(case: Case, errors: Errors, is_our_kernel: bool) -> str | None:
    """Says which errors are out of tolerance, if any is."""
    limits = _limits(case, is_our_kernel)
    excesses = [
        f"{name} is {error:.3g}, over the limit of {limit:.3g}"
        for name, error, limit in zip(Errors._fields, errors, limits, strict=True)
        if error > limit
    ]
    return f"out of tolerance: {'; '.join(excesses)}" if excesses else None
