"""The polar factor of a matrix in true f32, by Newton-Schulz iteration."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.models.workload import Workload

_SIZE, _TINY_SIZE = 4096, 16
# The smallest singular value starts near size^-1.5, and each iteration multiplies it by 1.5.
_ITERATIONS = 40


def newton_schulz(tiny: bool) -> Workload:
    size = _TINY_SIZE if tiny else _SIZE

    def step(state: None, matrix: jax.Array) -> tuple[None, jax.Array]:
        def iterate(_: int, x: jax.Array) -> jax.Array:
            return 1.5 * x - 0.5 * (x @ (x.T @ x))

        return state, lax.fori_loop(0, _ITERATIONS, iterate, matrix / jnp.linalg.norm(matrix))

    def draw(key: jax.Array) -> tuple[None, jax.Array]:
        return None, jax.random.normal(key, (size, size))

    return Workload(step, draw, precision="highest")
