"""The polar factor of a matrix in true f32, by Newton-Schulz iteration."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.models.workload import Workload

_SIZE, _TINY_SIZE = 4096, 16
# The smallest singular value starts near size^-1.5, and each iteration multiplies it by 1.5.
_ITERATIONS = 40


def iterated(matrix: jax.Array, steps: int) -> jax.Array:
    return lax.fori_loop(0, steps, lambda _, x: 1.5 * x - 0.5 * (x @ (x.T @ x)), matrix)


def newton_schulz(tiny: bool) -> Workload:
    size = _TINY_SIZE if tiny else _SIZE

    def step(state: None, matrix: jax.Array) -> tuple[None, jax.Array]:
        return state, iterated(matrix / jnp.linalg.norm(matrix), _ITERATIONS)

    def draw(key: jax.Array) -> tuple[None, jax.Array]:
        return None, jax.random.normal(key, (size, size))

    return Workload(step, draw, precision="highest")
