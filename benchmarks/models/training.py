"""A training step with AdamW."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from benchmarks.models.workload import Workload


def training_workload(
    loss_and_outputs: Callable[..., tuple[jax.Array, Any]],
    draw_parameters_and_batch: Callable[[jax.Array], tuple[Any, ...]],
) -> Workload:
    optimizer = optax.adamw(1e-4)

    def step(state: Any, *batch: jax.Array) -> tuple[Any, Any]:
        parameters, moments = state
        outputs, gradients = jax.value_and_grad(loss_and_outputs, has_aux=True)(parameters, *batch)
        updates, moments = optimizer.update(gradients, moments, parameters)
        return (optax.apply_updates(parameters, updates), moments), outputs

    def draw(key: jax.Array) -> tuple[Any, ...]:
        parameters, *batch = draw_parameters_and_batch(key)
        return (parameters, optimizer.init(parameters)), *batch

    # Adam's first moment starts at zero, so one step leaves a tenth of the gradient in it.
    return Workload(step, draw, lambda state: optax.tree_utils.tree_get(state[1], "mu"))
