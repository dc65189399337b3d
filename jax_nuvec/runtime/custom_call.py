"""Registers the launcher with XLA, and calls it."""

import contextlib
import importlib.metadata
import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jaxlib
import numpy as np

from jax_nuvec.runtime import cubins, nvrtc
from jax_nuvec.runtime.device import attached_device
from jax_nuvec.runtime.program import FORMAT_VERSION, Program, encode

GEMM_TARGET = "nuvec_gemm"
ELEMENTWISE_TARGET = "nuvec_elementwise"
ROW_SUM_TARGET = "nuvec_row_sum"
QUANTIZE_TARGET = "nuvec_quantize"
SCALED_PRODUCT_TARGET = "nuvec_scaled_product"
TARGETS = GEMM_TARGET, ELEMENTWISE_TARGET, ROW_SUM_TARGET, QUANTIZE_TARGET, SCALED_PRODUCT_TARGET

_RECORDING_RELEASE = "0.11.2"
_REBUILD_ADVICE = "install jax_nuvec again on Linux, with a C++ compiler and pip's build isolation"


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJOR|INOR) (\d+)", header)))


def load_launcher() -> ModuleType:
    """The compiled module, if it suits this package and this JAX."""
    try:
        launcher = importlib.import_module("jax_nuvec._launcher")
    except ImportError as error:
        raise RuntimeError(f"jax_nuvec's launcher did not load: {_REBUILD_ADVICE}") from error
    if launcher.FORMAT_VERSION < FORMAT_VERSION:
        raise RuntimeError(f"jax_nuvec's launcher is from an older release: {_REBUILD_ADVICE}")
    # Registering a handler from newer headers would stop JAX's whole GPU back end from starting.
    if (installed := _jaxlib_ffi_version()) < launcher.FFI_VERSION:
        raise RuntimeError(
            f"jax_nuvec was built for XLA's FFI version {launcher.FFI_VERSION}, and this jaxlib has"
            f" {installed}: upgrade JAX, or {_REBUILD_ADVICE}"
        )
    return launcher


def can_record() -> bool:
    """Whether the CUDA plugin has the interface of ffi/record_api.h."""
    versions = set()
    for name in "jax-cuda12-pjrt", "jax-cuda13-pjrt":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.add(importlib.metadata.version(name))
    return versions == {jaxlib.__version__} == {_RECORDING_RELEASE}


def _register() -> None:
    """Starts no back end. An unusable launcher is reported when a kernel is first needed."""
    try:
        launcher = load_launcher()
    except RuntimeError:
        return
    if can_record():
        jax.ffi.register_ffi_target("nuvec_registrar", launcher.registrar(TARGETS), platform="CUDA")
        return
    for target in TARGETS:
        jax.ffi.register_ffi_target(target, launcher.handler(), platform="CUDA")


_register()


def require_recent_driver(driver: tuple[int, int]) -> None:
    """A cubin loads on any driver of its compiler's major version, which the bindings share."""
    needed = int(cubins.compiler_packages().get("cuda-bindings", "12").partition(".")[0])
    if driver[0] < needed:
        other_way = (
            "" if driver[0] < nvrtc.OLDEST_VERSION[0] else f", or use the cuda{driver[0]} extra"
        )
        raise RuntimeError(
            f"jax_nuvec compiles for CUDA {needed}, and the NVIDIA driver supports only CUDA"
            f" {driver[0]}.{driver[1]}: upgrade the driver{other_way}"
        )


def run_program(target: str, program: Program, operands: Sequence[jax.Array], result: Any) -> Any:
    """Traces a custom call that runs the program. Its workspace arrives uninitialised.

    `result` is a shape and dtype, or a list of them.
    """
    if attached_device():
        require_recent_driver(load_launcher().driver_version())
    results, structure = jax.tree.flatten(result)
    count = len(results)
    if program.workspace_bytes:
        results.append(jax.ShapeDtypeStruct((program.workspace_bytes,), np.uint8))
    attributes = encode(program, cubins.cubins_for(program.kernels))
    written = jax.ffi.ffi_call(target, results)(*operands, **attributes)
    return jax.tree.unflatten(structure, written[:count])
