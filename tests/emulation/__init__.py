"""Runs the kernels' CUDA source on the CPU, so that a wrong kernel fails without a GPU.

The source is compiled as C++ by GCC 12 or later, with its `asm` statements rewritten by the table
in instructions.py. Clusters run one after another, and each of their threads is a fiber.

It is as unkind as a GPU may be:

- A warp runs as far as it can before another starts.
- Results, the workspace and shared memory start as NaN, and local variables as garbage.
- An asynchronous load fills its target with NaN at once, and delivers only when it is waited for.
  TMA stores and wgmma take effect only then too, and wgmma reads NaN where its operands changed
  while it was in flight.
- `KernelError` reports an access that is out of bounds or misaligned, a write to an operand, a read
  of an earlier kernel's results before griddepcontrol.wait, a block that ends with work in flight,
  a deadlock, and a launch or a tensor map that the driver would refuse.

It does not model timing, registers (their number, or writes to those that a wgmma in flight
reads), blocks of different clusters that wait for each other, fences of any kind, the tensor
cores' truncation as they add, or the errors of CUDA's maths functions. It tries one order of
threads, and so misses most races.
"""

from emulation.launching import KernelError, run_program

__all__ = ["KernelError", "run_program"]
