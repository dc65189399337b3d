"""A call of every public function that computes, with each way of giving it arguments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_nuvec as nv

MATRICES = ((1,), (0,)), ((), ())
E4M3 = jnp.float8_e4m3fn


def operands(dtype=np.float32):
    """They are on the device, and exact in FP8."""
    rng = np.random.default_rng(0)

    def draw(*shape, dtype=dtype):
        return jax.device_put(rng.integers(1, 5, shape).astype(dtype))

    return {
        "x": draw(16, 32),
        "w": draw(32, 16),
        "bias": draw(16),
        "larger": draw(2, 16, 16),
        "row": draw(32),
        "experts": draw(2, 32, 16),
        "sizes": jax.device_put(np.array([6, 10], np.int32)),
        "stored": draw(16, 32, dtype=E4M3),
        "stack": draw(2, 16, 32, dtype=E4M3),
        "scale": draw(dtype=np.float32),
        "scales": draw(16, 1, dtype=np.float32),
        "square": jax.device_put((16 * np.eye(16) + rng.integers(0, 2, (16, 16))).astype(dtype)),
        "labels": draw(16, dtype=np.int32),
    }


# Each takes the operands that it names. The first is the one to map and differentiate.
DIFFERENTIABLE = {
    "matmul": lambda x, w: nv.matmul(x, w),
    "matmul of a stack": lambda x, experts: nv.matmul(x, experts),
    "dot_general": lambda x, w: nv.dot_general(x, w, MATRICES),
    "einsum": lambda x, w: nv.einsum("mk,kn->nm", x, w),
    "einsum of three": lambda x, w, bias: nv.einsum("mk,kn,n->m", x, w, bias),
    "gemm": lambda x, w, bias: nv.gemm(x, w, bias, alpha=2.0, beta=0.5),
    "gemm with traced factors": lambda scale, x, w, bias: nv.gemm(
        x, w, bias, alpha=scale, beta=scale
    ),
    "gemm with a larger c": lambda x, w, larger: nv.gemm(x, w, larger, beta=0.5),
    "linear": lambda x, w, bias: nv.linear(x, w, bias, activation=jax.nn.gelu),
    "linear of its bias": lambda bias, x, w: nv.linear(x, w, bias),
    "gated_linear": lambda x, w: nv.gated_linear(x, w, w),
    "fused_matmul": lambda x, w, bias: nv.fused_matmul(
        x, w, lambda s, r: jnp.sqrt(s) * r[None], bias
    ),
    "elementwise": lambda x, row: nv.elementwise(lambda a, b: a * jnp.tanh(b[None]))(x, row),
    "elementwise with a keyword": lambda x: nv.elementwise(jax.nn.gelu)(x, approximate=False),
    "add": lambda x, scales: nv.add(x, scales.astype(x.dtype)),
    "exp": lambda x: nv.exp(x),
    "row_sum": lambda x: nv.row_sum(x),
    "linear_cross_entropy": lambda x, w, labels: nv.linear_cross_entropy(x, w, labels, z_loss=0.5),
    "linear_cross_entropy of each token": lambda x, w, labels, scale: nv.linear_cross_entropy(
        x, w, labels, weights=scale, reduction="none", softcap=99
    ),
    "ragged_dot": lambda x, experts, sizes: nv.ragged_dot(x, experts, sizes),
    "linear in groups": lambda x, experts, bias, sizes: nv.linear(
        x, experts, jnp.stack([bias, bias]), activation=jax.nn.silu, group_sizes=sizes
    ),
    "experts": lambda x, experts, labels, scales: nv.experts(
        x, experts, experts, experts.mT, labels.reshape(16, 1), scales
    ),
    "linear in groups with fp8": lambda x, experts, bias, sizes: nv.linear(
        x, experts, bias, activation=jnp.tanh, group_sizes=sizes, fp8="row"
    ),
    "linalg": lambda square, bias: nv.linalg.cho_solve(
        (nv.linalg.cholesky(square.astype("f4")), True),
        nv.linalg.solve_triangular(square.astype("f4"), bias.astype("f4")),
    ),
    "fp8.matmul": lambda x, w: nv.fp8.matmul(x, w),
    "fp8.matmul by blocks": lambda x, experts: nv.fp8.matmul(x, experts, recipe="block"),
    "fp8.dot_general": lambda x, w: nv.fp8.dot_general(x, w, MATRICES, recipe="row"),
    "fp8.dequantize": lambda scales, stack: nv.fp8.dequantize(stack, scales),
}
CALLS = DIFFERENTIABLE | {
    "fp8.quantize": lambda x: nv.fp8.quantize(x, "row"),
    "fp8.quantize with a scale": lambda x, scale: nv.fp8.quantize(x, scale=scale),
    "fp8.scaled_matmul": lambda scales, stack, stored, scale, bias: nv.fp8.scaled_matmul(
        stack, stored, scales, scale, bias, alpha=scale, beta=0.5
    ),
}


def arguments_of(call, dtype=np.float32):
    given, code = operands(dtype), call.__code__
    return [given[name] for name in code.co_varnames[: code.co_argcount]]


def bound(name, dtype=np.float32):
    return functools.partial(CALLS[name], *arguments_of(CALLS[name], dtype))
