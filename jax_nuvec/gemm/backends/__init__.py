"""The registry of the kernels that multiply. Of equally fast plans, the earlier one wins."""

from jax_nuvec.gemm.backends import direct, mma, outer, skinny, wgmma

BACKENDS = {kernel.BACKEND.name: kernel.BACKEND for kernel in (wgmma, mma, direct, outer, skinny)}
