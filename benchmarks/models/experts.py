"""A mixture of 64 SwiGLU experts in bf16, with `lax.ragged_dot`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.models.workload import Workload

_EXPERTS_PER_TOKEN = 2


class Sizes(NamedTuple):
    experts: int = 64
    tokens: int = 4096
    width: int = 2048
    hidden: int = 1024


_TINY = Sizes(experts=4, tokens=12, width=16, hidden=8)


def _layer(weights: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    # In true f32, as is usual for a router: rounding would send some tokens elsewhere.
    logits = jnp.matmul(x.astype(jnp.float32), weights["router"], precision="highest")
    scores, experts = lax.top_k(logits, _EXPERTS_PER_TOKEN)
    order = jnp.argsort(experts.ravel())
    group_sizes = jnp.bincount(experts.ravel(), length=logits.shape[-1])
    rows = x[order // _EXPERTS_PER_TOKEN]
    gate, up = (lax.ragged_dot(rows, weights[name], group_sizes) for name in ("gate", "up"))
    answers = lax.ragged_dot(jax.nn.silu(gate) * up, weights["down"], group_sizes)
    by_token = answers[jnp.argsort(order)].reshape(*experts.shape, -1)
    return (by_token * jax.nn.softmax(scores)[..., None]).sum(1).astype(x.dtype)


def forward_and_backward(tiny: bool) -> Workload:
    experts, tokens, width, hidden = _TINY if tiny else Sizes()

    def step(_: Any, weights: Any, x: jax.Array, cotangent: jax.Array) -> tuple[Any, jax.Array]:
        y, backward = jax.vjp(_layer, weights, x)
        return backward(cotangent), y

    def draw(key: jax.Array) -> tuple[Any, ...]:
        keys = iter(jax.random.split(key, 5))

        def matrices(*shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
            return (jax.random.normal(next(keys), shape) * shape[-2] ** -0.5).astype(dtype)

        weights = {
            "router": matrices(width, experts, dtype=jnp.float32),
            "gate": matrices(experts, width, hidden),
            "up": matrices(experts, width, hidden),
            "down": matrices(experts, hidden, width),
        }
        x, cotangent = jax.random.normal(next(keys), (2, tokens, width)).astype(jnp.bfloat16)
        # The state is only room for the gradients.
        return jax.tree.map(jnp.zeros_like, (weights, x)), weights, x, cotangent

    return Workload(step, draw, gradients_in=lambda state: state)
