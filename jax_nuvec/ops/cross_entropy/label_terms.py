"""The launch of kernels/passes/correct_labels.cu."""

import math
from collections.abc import Sequence

import jax

from jax_nuvec.gemm.matrix import ceil_div
from jax_nuvec.runtime import custom_call
from jax_nuvec.runtime.arguments import Member, Pointer
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Address, Program
from jax_nuvec.runtime.source import Component, Grid, make_launch

_THREADS, _LONGEST_RUN = 256, 4
# The operands, and then the result.
_BUFFERS = {
    "total": "const f32",
    "x": "const bf16",
    "sorted_labels": "const int",
    "sorted_tokens": "const int",
    "factors": "const f32",
    "at_label": "const f32",
    "stored": "const f32",
    "scale": "const f32",
    "corrected": "f32",
}


def correction_program(tokens: int, features: int, device: Device) -> Program:
    run = math.gcd(features, _LONGEST_RUN)
    members: dict[str, Member] = {
        name: Pointer(element, Address(i)) for i, (name, element) in enumerate(_BUFFERS.items())
    }
    own = Component(members | {"tokens": tokens}, {"RUN": run, "RUNS": features // run})
    grid = Grid(ceil_div(tokens * features // run, _THREADS), _THREADS)
    launch = make_launch("passes/correct_labels.cu", "nuvec_correct_labels", device, grid, own)
    return Program((launch,), overwrites=(0,))


def run_correction(device: Device, operands: Sequence[jax.Array]) -> jax.Array:
    total, x = operands[:2]
    program = correction_program(x.shape[0], x.shape[1], device)
    like = jax.ShapeDtypeStruct(total.shape, total.dtype)
    return custom_call.run_program(custom_call.RESCALE_TARGET, program, operands, like)
