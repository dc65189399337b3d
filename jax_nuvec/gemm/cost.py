"""Estimates a plan's time in microseconds, from what its kernels ask of the GPU."""

import math
from typing import Any

from jax_nuvec.gemm.backends import BACKENDS
from jax_nuvec.gemm.demand import Demand
from jax_nuvec.gemm.matrix import SECTOR_BYTES
from jax_nuvec.gemm.plan import Plan
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.slabs import count_slabs
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.rates import Rates


def _slowest(gpu: Any, *times: float) -> float:
    """The largest, plus a little for each of the others that comes close to it."""
    return sum(time**gpu.sharpness for time in times) ** (1 / gpu.sharpness)


def _partial_sector_bytes(gpu: Any, problem: Problem, demand: Demand) -> float:
    """What it costs that stores begin and end inside a sector, as bytes of memory traffic."""
    result, (rows, columns) = problem.result, demand.written
    width = columns if result.is_row_major else rows
    if result.alignment >= SECTOR_BYTES or width >= result.as_stored.columns:
        return 0
    stores = len(problem.outputs) * problem.bytes_of(result) / result.item_bytes / width
    return stores * gpu.partial_sector_bytes


def _multiplying_us(plan: Plan, device: Device, rates: Rates) -> float:
    demand = BACKENDS[plan.choice.kernel].demand(plan.kernel, rates)
    problem, gpu = plan.problem, rates.gpu
    average = demand.tiles / device.multiprocessors
    # How the tiles of ragged rows fall into waves is not known yet.
    most = max(1, average + 0.5) if problem.is_ragged_in_m else math.ceil(average)
    waves: float = max(1, math.ceil(most / demand.resident - 0.25))
    most, waves = (x + demand.last_wave - 1 for x in (most, waves))
    l2_bytes = demand.depth * sum(reading.l2_bytes_per_k(gpu) for reading in demand.readings)
    on_sm = max(
        (most - gpu.tail_refund * (most - average)) * demand.busy_cycles,
        waves * demand.latency_cycles,
    )
    in_l2 = l2_bytes * max(most / gpu.sm_bytes_per_cycle, average / gpu.l2_bytes_per_cycle)
    copies = (x for array in problem.quantized for x in array.copies)
    streamed = *problem.results, *copies, *problem.operands[2:]
    memory_bytes: float = sum(map(problem.bytes_of, streamed))
    for operand, reading in zip((problem.a, problem.b), demand.readings, strict=True):
        overhead = gpu.memory_row_bytes / reading.row_bytes if reading.cuts_rows else 0
        memory_bytes += problem.bytes_of(operand) * (1 + overhead)
    memory_bytes += _partial_sector_bytes(gpu, plan.kernel.problem, demand)
    in_memory = memory_bytes / gpu.memory_bytes_per_us
    limits = on_sm / gpu.cycles_per_us, in_l2 / gpu.cycles_per_us, in_memory
    return demand.start_us + _slowest(gpu, *limits)


def estimate(plan: Plan, device: Device, rates: Rates | None = None) -> float:
    """Calibration tries other `rates` than the device's."""
    rates = rates or device.rates
    if slab := plan.first_slab:
        return count_slabs(plan.problem, slab) * estimate(Plan(slab, plan.kernel), device, rates)
    passes = (*plan.passes_before, *plan.passes_after)
    return _multiplying_us(plan, device, rates) + sum(x.microseconds(rates.passes) for x in passes)
