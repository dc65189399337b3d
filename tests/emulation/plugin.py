"""The `emulated` fixture, and marks for tests that run kernels with or without a GPU."""

import functools
import os
import sys
from unittest import mock

import jax
import pytest
import simulation
from checks import ON_GPU

from emulation import run_program
from jax_nuvec.ops.cross_entropy import label_terms, rescale
from jax_nuvec.ops.dequantize import lowering as dequantize_lowering
from jax_nuvec.ops.dot import lowering
from jax_nuvec.ops.elementwise import lowering as elementwise_lowering
from jax_nuvec.ops.fp8.quantize import lowering as quantize_lowering
from jax_nuvec.ops.gather_sum import lowering as gather_sum_lowering
from jax_nuvec.ops.linalg import lowering as linalg_lowering
from jax_nuvec.ops.row_sum import lowering as row_sum_lowering
from jax_nuvec.ops.sharding import automatic_mesh
from jax_nuvec.runtime import custom_call

EVERYTHING_VARIABLE = "NUVEC_EMULATE_ALL"

needs_emulator = pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux")
runs_kernels = pytest.mark.gpu if ON_GPU else needs_emulator
slow_to_emulate = pytest.mark.skipif(
    not (ON_GPU or os.environ.get(EVERYTHING_VARIABLE)),
    reason=f"needs a GPU, or {EVERYTHING_VARIABLE}=1",
)

# By the name of their stand-in in simulation.py.
_REAL_FUNCTIONS = {
    "run_plan": lowering.run_plan,
    "run_elementwise": elementwise_lowering.run_plan,
    "run_row_sum": row_sum_lowering.run_plan,
    "run_gather_sum": gather_sum_lowering.run_plan,
    "run_system": linalg_lowering.run_steps,
    "run_rescale": rescale.run_rescale,
    "run_correction": label_terms.run_correction,
    "run_dequantize": dequantize_lowering.run_plan,
    "run_quantize": quantize_lowering.run_plan,
}
# Part of jit's cache key, so that emulated and simulated calls never share an executable.
_is_emulated = jax.make_user_context(default_value=False)


def _call_emulator(target, program, operands, results):
    """Has the signature of `custom_call.run_program`, for one result or several."""
    types, structure = jax.tree.flatten(results)
    written = jax.pure_callback(
        lambda *arrays: run_program(program, arrays, types), types, *operands
    )
    return structure.unflatten(written)


def on_emulator(function):
    """`function`, with the emulator in place of any custom call that it traces."""

    @functools.wraps(function)
    def traced(*args, **kwargs):
        with mock.patch.object(custom_call, "run_program", _call_emulator):
            return function(*args, **kwargs)

    return traced


def _refuse_automatic_mesh(*_):
    """custom_partitioning drops Python callbacks, and XLA would crash on calling one."""
    raise NotImplementedError("`emulated` needs an explicit mesh or shard_map")


@pytest.fixture
def emulated(monkeypatch):
    """Calls on a CPU device run their real kernels, and not the simulation's plain JAX."""
    if sys.platform != "linux":
        pytest.skip("the emulator needs Linux")
    for stand_in, real in _REAL_FUNCTIONS.items():
        monkeypatch.setattr(simulation, stand_in, on_emulator(real))
    monkeypatch.setattr(automatic_mesh, "lower", _refuse_automatic_mesh)
    with _is_emulated(True):
        yield
