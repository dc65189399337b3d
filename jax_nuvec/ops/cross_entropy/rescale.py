"""The launch of kernels/passes/rescale.cu."""

from collections.abc import Sequence

import jax

from jax_nuvec.gemm.matrix import ITEM_BYTES, ceil_div, power_of_two_from
from jax_nuvec.ops.cross_entropy.problems import Head
from jax_nuvec.runtime import custom_call
from jax_nuvec.runtime.arguments import Member, Pointer
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Address, Program
from jax_nuvec.runtime.source import Component, Grid, Settings, make_launch

_MOST_THREADS, _RUNS, _RUN_BYTES = 256, 4, 16
# The operands, as `KernelSteps.rescale` gives them, and then the result.
_BUFFERS = {
    "exponentials": "const Element",
    "references": "const f32",
    "largest": "const f32",
    "factor": "const f32",
    "labels": "const int",
    "at_label": "const f32",
    "skips": "const int",
    "gradient": "Element",
}


def rescale_program(head: Head, tokens: int, device: Device) -> Program:
    runs = ceil_div(head.classes * ITEM_BYTES[head.dtype], _RUN_BYTES)
    threads = power_of_two_from(ceil_div(runs, _RUNS), 32, _MOST_THREADS)
    members: dict[str, Member] = {
        name: Pointer(element, Address(i)) for i, (name, element) in enumerate(_BUFFERS.items())
    }
    members |= {"tokens": tokens, "classes": head.classes, "pitch": head.pitch}
    settings: Settings = {"Element": head.dtype, "SPAN": head.span, "RUNS": _RUNS}
    grid, own = Grid(tokens, threads), Component(members, settings)
    launch = make_launch("passes/rescale.cu", "nuvec_rescale", device, grid, own)
    return Program((launch,), overwrites=(0,))


def run_rescale(head: Head, device: Device, operands: Sequence[jax.Array]) -> jax.Array:
    like = jax.ShapeDtypeStruct(operands[0].shape, operands[0].dtype)
    program = rescale_program(head, like.shape[0], device)
    return custom_call.run_program(custom_call.RESCALE_TARGET, program, operands, like)
