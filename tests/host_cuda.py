"""Runs epilogues' CUDA text on the emulator, which has C's maths library in place of CUDA's.

This checks what the text computes. Only a GPU shows the errors of CUDA's own functions.
"""

import functools

import emulation
import jax
import numpy as np

from jax_nuvec.runtime.program import Address, Kernel, Launch, Program
from jax_nuvec.runtime.source import expand_includes

_INPUTS, _THREADS = 3, 32


def _kernel(expressions):
    types = expand_includes("ptx/complex.cuh", {})
    inputs = "".join(f", x{i} = args.inputs[{i} * args.size + at]" for i in range(_INPUTS))
    cases = (f"case {i}: args.results[at] = {x}; break;" for i, x in enumerate(expressions))
    source = f"""{types}
struct Arguments {{ const f32* inputs; f32* results; i64 size, expression; }};
extern "C" __global__ void evaluate(Arguments args) {{
  for (i64 at = threadIdx.x; at < args.size; at += blockDim.x) {{
    const f32 sum = 0{inputs};
    switch (args.expression) {{ {" ".join(cases)} }}
  }}
}}"""
    return Kernel("evaluate", source, 90)


def compile_expressions(expressions):
    """Returns a function of f32 arrays `x0`, `x1` and so on for each expression. The sum is 0."""
    kernel = _kernel(expressions)

    def run(index, *arrays):
        given = np.zeros((_INPUTS, arrays[0].size), np.float32)
        given[: len(arrays)] = [np.ravel(x) for x in arrays]
        launch = Launch(kernel, (Address(0), Address(1), arrays[0].size, index), 1, _THREADS)
        result = jax.ShapeDtypeStruct(arrays[0].shape, np.float32)
        return emulation.run_program(Program((launch,)), [given], [result])[0]

    return [functools.partial(run, index) for index in range(len(expressions))]
