"""Fills a custom call's results and workspace with NaN before its first step."""

from dataclasses import replace

import jax

from jax_nuvec.runtime.custom_call import RESCALE_TARGET, run_program
from jax_nuvec.runtime.device import attached_device
from jax_nuvec.runtime.program import Address, Kernel, Launch

# Bytes of all ones are NaN in every float format, FP8's included.
_SOURCE = """
struct Arguments { unsigned char* to; long long size; };
extern "C" __global__ void poison(Arguments args) {
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < args.size;
       i += gridDim.x * blockDim.x) {
    args.to[i] = 0xFF;
  }
}
"""


def run_poisoned(target, program, operands, result):
    """Has the signature of `custom_call.run_program`."""
    if target == RESCALE_TARGET:
        # These passes write only what changes, so their result must stay their operand.
        return run_program(target, program, operands, result)
    kernel = Kernel("poison", _SOURCE, attached_device().architecture)
    sizes = [*(x.size * x.dtype.itemsize for x in jax.tree.leaves(result)), program.workspace_bytes]
    fills = (
        Launch(kernel, (Address(buffer), size), blocks=256, threads=256)
        for buffer, size in enumerate(sizes, len(operands))
        if size
    )
    return run_program(
        target, replace(program, steps=(*fills, *program.steps), overwrites=()), operands, result
    )
