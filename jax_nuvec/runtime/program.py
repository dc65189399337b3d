"""A custom call's work: a list of steps over its buffers, and the format that carries it.

`ffi/launcher.cc` reads the format, and `docs/architecture.md` specifies it. Exported programs
contain it, so a change needs a new FORMAT_VERSION and the launcher must keep reading the old one.
"""

import hashlib
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

FORMAT_VERSION = 1

_CLEAR, _LAUNCH = range(2)
_INTEGER, _POINTER, _TENSOR_MAP = range(3)
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_PROMOTIONS = {0: 0, 64: 1, 128: 2, 256: 3}


class Address(NamedTuple):
    """A byte of a buffer. Buffers count through the operands, the results and the workspace."""

    buffer: int
    offset: int = 0


class MapType(IntEnum):
    """Values of the driver's CUtensorMapDataType."""

    BITS16 = 1
    BITS32 = 2
    ROUND_TO_TF32 = 11


class MapAxis(NamedTuple):
    extent: int
    stride_bytes: int
    box: int


@dataclass(frozen=True)
class TensorMap:
    address: Address
    type: MapType
    swizzle_bytes: int
    axes: tuple[MapAxis, ...]
    """Contiguous axis first."""
    promotion_bytes: int
    """How much L2 fetches from memory on a miss."""


Field = int | Address | TensorMap


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    architecture: int


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    fields: tuple[Field, ...]
    """The members of the kernel's one argument, in order."""
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    starts_early: bool = True
    """Whether the kernel may start while the one before it ends."""


@dataclass(frozen=True)
class Clear:
    start: Address
    size: int


@dataclass(frozen=True)
class Program:
    steps: tuple[Launch | Clear, ...]
    workspace_bytes: int = 0

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        launches = (step for step in self.steps if isinstance(step, Launch))
        return tuple(dict.fromkeys(launch.kernel for launch in launches))


def argument_bytes(fields: tuple[Field, ...]) -> int:
    """The size of the struct that the launcher packs these fields into."""
    size, widest = 0, 8
    for field in fields:
        length, alignment = (128, 64) if isinstance(field, TensorMap) else (8, 8)
        size += -size % alignment + length
        widest = max(widest, alignment)
    return size + -size % widest


def _encode_field(field: Field) -> list[int]:
    if isinstance(field, Address):
        return [_POINTER, *field]
    if isinstance(field, TensorMap):
        swizzle, promotion = _SWIZZLES[field.swizzle_bytes], _PROMOTIONS[field.promotion_bytes]
        header = [*field.address, field.type, swizzle, promotion, len(field.axes)]
        return [_TENSOR_MAP, *header, *(word for axis in field.axes for word in axis)]
    return [_INTEGER, field]


def encode(program: Program, cubins: Mapping[Kernel, bytes]) -> dict[str, Any]:
    """The custom call's attributes."""
    data = bytearray()

    def include(item: bytes) -> tuple[int, int]:
        data.extend(item)
        return len(data) - len(item), len(item)

    described = {}
    for kernel in program.kernels:
        digest = struct.unpack_from("<2q", hashlib.sha256(cubins[kernel]).digest())
        ranges = *include(cubins[kernel]), *include(kernel.name.encode())
        described[kernel] = [*digest, *ranges, kernel.architecture]

    words: list[int] = []
    for step in program.steps:
        if isinstance(step, Clear):
            words += [_CLEAR, *step.start, step.size]
            continue
        words += [_LAUNCH, *described[step.kernel], step.blocks, step.threads, step.shared_bytes]
        words += [step.cluster, step.starts_early, len(step.fields)]
        for field in step.fields:
            words += _encode_field(field)
    steps = np.array(words, np.int64)
    return {"version": np.int64(FORMAT_VERSION), "steps": steps, "data": bytes(data)}
