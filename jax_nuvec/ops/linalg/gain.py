"""Whether a system's steps are expected to beat cuSOLVER's factorisation or cuBLAS's solve."""

from jax_nuvec.ops.linalg.system import System
from jax_nuvec.runtime.device import Device

_MARGIN = 1.1


def xla_microseconds(system: System, device: Device) -> float:
    """Errs low where XLA has not been measured: on batches, and on few right-hand sides."""
    xla = device.rates.xla
    if system.is_cholesky:
        return system.order * xla.cholesky_us_per_row + system.flops / xla.cholesky_flop_per_us
    share = min(1, system.result.rows / xla.solve_least_measured_sides)
    return system.order * share * xla.solve_us_per_row + system.flops / xla.solve_flop_per_us


def why_too_small(system: System, device: Device) -> str | None:
    """Needs no plan. The gain is in the products, so they must be most of the work."""
    if device.rates.xla is None:
        return f"no gain has been measured on the {device.name}"
    if system.order < device.rates.xla.least_triangle:
        return f"the matrix has fewer than {device.rates.xla.least_triangle} rows"
    if system.result.rows < device.rates.xla.least_sides:
        return f"there are fewer than {device.rates.xla.least_sides} right-hand sides"
    return None


def why_no_gain(system: System, microseconds: float, device: Device) -> str | None:
    gains = xla_microseconds(system, device) >= _MARGIN * microseconds
    return None if gains else "XLA is expected to be as fast"
