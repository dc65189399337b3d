"""The custom call that runs a program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_nuvec.runtime import cubins, launcher, stacking
from jax_nuvec.runtime.device import attached_device
from jax_nuvec.runtime.program import Program, encode

GEMM_TARGET = "nuvec_gemm"
ELEMENTWISE_TARGET = "nuvec_elementwise"
ROW_SUM_TARGET = "nuvec_row_sum"
QUANTIZE_TARGET = "nuvec_quantize"
SCALED_PRODUCT_TARGET = "nuvec_scaled_product"
RESCALE_TARGET = "nuvec_rescale"
GATHER_SUM_TARGET = "nuvec_gather_sum"
LINALG_TARGET = "nuvec_linalg"
TARGETS = (
    *(GEMM_TARGET, ELEMENTWISE_TARGET, ROW_SUM_TARGET, GATHER_SUM_TARGET),
    *(QUANTIZE_TARGET, SCALED_PRODUCT_TARGET, RESCALE_TARGET, LINALG_TARGET),
)

launcher.register(TARGETS)


@functools.lru_cache(maxsize=256)
def _shared_call(
    target: str,
    results: tuple[Any, ...],
    overwrites: tuple[int, ...],
    version: np.int64,
    words: tuple[int, ...],
    data: bytes,
) -> Callable[..., Any]:
    """JAX lowers a jitted function once for a module, which so holds one copy of the cubins."""

    def launch(*operands: jax.Array) -> Any:
        aliases = {operand: result for result, operand in enumerate(overwrites)}
        call = jax.ffi.ffi_call(target, results, input_output_aliases=aliases)
        return call(*operands, version=version, steps=np.array(words, np.int64), data=data)

    return jax.jit(launch)


def run_program(target: str, program: Program, operands: Sequence[jax.Array], result: Any) -> Any:
    """Traces a custom call that runs the program. Its workspace arrives uninitialised.

    `result` is a shape and dtype, or a list of them.
    """
    if attached_device():
        launcher.require_recent_driver(launcher.load_launcher().driver_version())
    results, structure = jax.tree.flatten(result)
    count = len(results)
    if program.workspace_bytes:
        results.append(jax.ShapeDtypeStruct((program.workspace_bytes,), np.uint8))
    encoded = encode(program, cubins.cubins_for(program.kernels))
    words = tuple(encoded["steps"].tolist())
    call = _shared_call(
        target, tuple(results), program.overwrites, encoded["version"], words, encoded["data"]
    )
    return jax.tree.unflatten(structure, stacking.with_barriers(call(*operands)[:count]))
