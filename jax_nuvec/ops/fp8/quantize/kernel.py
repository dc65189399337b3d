"""The launches of kernels/impls/quantize.cu."""

import math
from dataclasses import dataclass, replace

from jax_nuvec.gemm.backends.cublaslt import ALIGNMENT, Granularity, blocks_in
from jax_nuvec.gemm.matrix import ceil_div, round_up
from jax_nuvec.runtime.arguments import Members, Pointer, Struct
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Address, Launch, Program
from jax_nuvec.runtime.source import Component, Grid, Settings, make_launch

_THREADS = 256
# In tiles, so that the transposed copy is written in runs of 1 KB.
_RASTER_GROUP_ROWS = 8


@dataclass(frozen=True)
class QuantizePlan:
    """The call takes x and any maxima, and gives the values and then the scales of each copy."""

    dtype: str
    format: str
    granularity: Granularity
    copies: tuple[bool, ...]
    """For each, whether it is transposed."""
    matrices: int
    rows: int
    columns: int
    matrices_per_scale: int
    """More than one only for a tensor's scale."""
    has_maxima: bool = False
    """Whether each copy's largest magnitudes are given, laid out as its scales."""
    gathers: bool = False
    """Whether each row's index in x is given instead, for one matrix."""

    @property
    def pitch(self) -> int:
        """Of the transposed copy."""
        return round_up(self.rows, ALIGNMENT)

    def values_shape(self, is_transposed: bool) -> tuple[int, int, int]:
        rows, k = (self.columns, self.pitch) if is_transposed else (self.rows, self.columns)
        return self.matrices, rows, k

    def scales_shape(self, is_transposed: bool) -> tuple[int, int, int]:
        """Those of 1×128 blocks are transposed, as cuBLASLt reads them."""
        shape = self.granularity.scale_shape(*self.values_shape(is_transposed)[1:])
        first, second = shape[::-1] if self.granularity is Granularity.STRIP else shape
        return self.matrices // self.matrices_per_scale, first, second

    @property
    def workspace_bytes(self) -> int:
        """For the maxima that a first pass measures. Both copies share a tensor's."""
        if self.has_maxima or not self.granularity.spans_k:
            return 0
        sizes = [4 * math.prod(self.scales_shape(is_transposed)) for is_transposed in self.copies]
        return sizes[0] if self.granularity is Granularity.TENSOR else sum(sizes)


def _resident_blocks(plan: QuantizePlan, *, measures: bool) -> int:
    """The most whose threads have registers for a patch and for its scales."""
    if plan.dtype == "f32":
        return 2
    return 4 if measures or plan.granularity.spans_rows else 3


def _clear(start: Address, words: int, device: Device) -> Launch:
    own = Component({"words": Pointer("u32", start), "count": words}, {"LAUNCHES_DEPENDENTS": True})
    grid = Grid(ceil_div(words, _THREADS), _THREADS)
    return make_launch("passes/clear.cu", "nuvec_clear", device, grid, own)


def quantize_program(plan: QuantizePlan, device: Device) -> Program:
    granularity, used = plan.granularity, 0
    operands = 1 + len(plan.copies) if plan.has_maxima else 1 + plan.gathers
    workspace = operands + 2 * len(plan.copies)
    copies: dict[bool, Struct] = {}
    for index, is_transposed in enumerate(plan.copies):
        start = 0 if granularity is Granularity.TENSOR else used
        given = Address(1 + index if plan.has_maxima else 0)
        pointers = {
            "values": Pointer("char", Address(operands + 2 * index)),
            "scales": Pointer("f32", Address(operands + 2 * index + 1)),
            "maxima": Pointer("u32", Address(workspace, start) if plan.workspace_bytes else given),
        }
        copies[is_transposed] = Struct("Copy", pointers)
        used = start + 4 * math.prod(plan.scales_shape(is_transposed))
    # Threads of a copy that is not made still read a tensor's maximum.
    members: Members = {
        "x": Pointer("const Element", Address(0)),
        "indices": Pointer("const int", Address(int(plan.gathers))),
        "straight": copies.get(False) or copies[True],
        "transposed": copies.get(True) or copies[False],
        "rows": plan.rows,
        "pitch": plan.pitch,
        "columns": plan.columns,
        "matrices_per_scale": plan.matrices_per_scale,
    }
    grid = Grid(plan.matrices * blocks_in(plan.rows) * blocks_in(plan.columns), _THREADS)

    def launch(*, measures: bool) -> Launch:
        # Settings that make no difference are fixed, so that more calls share a kernel.
        is_plain = measures and granularity is Granularity.TENSOR
        settings: Settings = {
            "Element": plan.dtype,
            "Format": "e4m3" if measures else plan.format,
            "GATHERS": plan.gathers,
            "MEASURES": measures,
            "LAUNCHES_DEPENDENTS": measures,
            "SPANS_K": granularity.spans_k,
            "SPANS_ROWS": granularity.spans_rows,
            "STRAIGHT": False in copies or is_plain,
            "TRANSPOSED": True in copies and not is_plain,
            "RASTER_GROUP_ROWS": _RASTER_GROUP_ROWS if True in copies else 1,
            "RESIDENT_BLOCKS": _resident_blocks(plan, measures=measures),
        }
        name = f"nuvec_{'measure' if measures else 'quantize'}_{plan.dtype}_{granularity}"
        return make_launch("impls/quantize.cu", name, device, grid, Component(members, settings))

    if not plan.workspace_bytes:
        # The kernel reads x before it waits, so it must not overlap the kernel that writes x.
        return Program((replace(launch(measures=False), is_dependent=False),))
    clear = _clear(Address(workspace), plan.workspace_bytes // 4, device)
    return Program((clear, launch(measures=True), launch(measures=False)), plan.workspace_bytes)
