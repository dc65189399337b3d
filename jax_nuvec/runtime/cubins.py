"""Cubins for kernels: from memory, else from disk, else from NVRTC.

cuda.core has a disk cache too, but importing it and asking NVRTC's version for its key take several
times as long as a cached first call should.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs

from jax_nuvec.runtime import nvrtc
from jax_nuvec.runtime.files import write_atomically
from jax_nuvec.runtime.program import Kernel

CACHE_LIMIT_BYTES = 256 << 20
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    return platformdirs.user_cache_path("jax_nuvec") / "kernels"


@functools.cache
def compiler_packages() -> dict[str, str]:
    """The versions of the installed packages that decide which NVRTC compiles."""
    found = {}
    for name in ("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _read(entry: Path) -> bytes | None:
    """None for an entry that is missing, unreadable or damaged."""
    try:
        content = entry.read_bytes()
    except OSError:
        return None
    cubin, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    if hashlib.sha256(cubin).digest() != checksum:
        return None
    with contextlib.suppress(OSError):
        os.utime(entry)
    return cubin


def _evict_least_recently_used(directory: Path) -> None:
    entries = {entry: entry.stat() for entry in directory.iterdir()}
    kept = 0
    for entry in sorted(entries, key=lambda entry: -entries[entry].st_mtime):
        kept += entries[entry].st_size
        if kept > CACHE_LIMIT_BYTES:
            entry.unlink(missing_ok=True)


@functools.lru_cache(maxsize=512)
def cubin_for(kernel: Kernel) -> bytes:
    identity = f"{compiler_packages()}\n{kernel.architecture}\n{kernel.source}"
    entry = (
        cache_directory() / f"{kernel.name}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    )
    if (cubin := _read(entry)) is None:
        cubin = nvrtc.compile_kernel(kernel).cubin
        # A read-only or full disk only costs the next process a compilation.
        with contextlib.suppress(OSError):
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(entry, cubin + hashlib.sha256(cubin).digest())
            _evict_least_recently_used(entry.parent)
    return cubin


def cubins_for(kernels: Sequence[Kernel]) -> dict[Kernel, bytes]:
    """Compiles the missing ones side by side."""
    with ThreadPoolExecutor() as pool:
        return dict(zip(kernels, pool.map(cubin_for, kernels), strict=True))
