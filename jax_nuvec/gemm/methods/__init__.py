"""The ways of multiplying. `batch_invariant` takes the first that serves a problem."""

from jax_nuvec.gemm.methods.bf16x2 import BF16X2
from jax_nuvec.gemm.methods.decoding import DECODING
from jax_nuvec.gemm.methods.f16x3 import F16X3
from jax_nuvec.gemm.methods.fp8 import FP8
from jax_nuvec.gemm.methods.plain import FMA, NATIVE, TF32
from jax_nuvec.gemm.methods.tf32x3 import TF32X3

METHODS = {
    method.name: method for method in (NATIVE, TF32, TF32X3, F16X3, BF16X2, FMA, FP8, DECODING)
}
