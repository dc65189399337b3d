"""Fast, accurate matrix products for JAX on NVIDIA GPUs.

The names exported here are the whole public interface.
"""

from jax_nuvec import fp8, linalg
from jax_nuvec.api.elementwise import add, elementwise, exp
from jax_nuvec.api.experts import experts
from jax_nuvec.api.fused import fused_matmul, gated_linear, gemm, linear
from jax_nuvec.api.losses import linear_cross_entropy
from jax_nuvec.api.products import dot_general, einsum, matmul, ragged_dot
from jax_nuvec.api.quantized.weight import QuantizedWeight
from jax_nuvec.api.reductions import row_sum
from jax_nuvec.ops.base import primitive as _primitive
from jax_nuvec.ops.base.settings import options
from jax_nuvec.ops.cross_entropy import autodiff as _loss_autodiff  # noqa: F401  They add rules.
from jax_nuvec.ops.dot import autodiff as _dot_autodiff  # noqa: F401
from jax_nuvec.ops.linalg import autodiff as _linalg_autodiff  # noqa: F401
from jax_nuvec.ops.ragged import autodiff as _ragged_autodiff  # noqa: F401
from jax_nuvec.transforms.accelerate import accelerate
from jax_nuvec.transforms.autotune import autotune
from jax_nuvec.transforms.checkpointing import checkpoint_policy
from jax_nuvec.transforms.explain.explanation import explain
from jax_nuvec.transforms.exporting import export_checks

_primitive.give_rules_arrays()

__all__ = [
    "QuantizedWeight",
    "accelerate",
    "add",
    "autotune",
    "checkpoint_policy",
    "dot_general",
    "einsum",
    "elementwise",
    "exp",
    "experts",
    "explain",
    "export_checks",
    "fp8",
    "fused_matmul",
    "gated_linear",
    "gemm",
    "linalg",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "options",
    "ragged_dot",
    "row_sum",
]
