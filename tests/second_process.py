"""The work of the processes that test_processes.py starts: `second_process.py job *arguments`."""

import collections
import functools
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import simulation
from jax import P
from jax.sharding import AxisType

import jax_nuvec as nv

SPECS = P("x", "y"), P("y"), P()


def operands():
    from checks import normals  # Starts the back end.

    return normals(np.random.default_rng(0), (8, 16), (16, 12), (12,))


def layer(x, w, bias, activation=jnp.tanh):
    spec = P("x") if jax.sharding.get_abstract_mesh().explicit_axes else None
    return nv.linear(x, w, bias, activation=activation, out_sharding=spec)


def placed(mesh):
    return [
        jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)
        for x, spec in zip(operands(), SPECS, strict=True)
    ]


def export_and_compile(folder, name):
    """Leaves serialised programs in the folder, and says which executables its cache held."""
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_compilation_cache_dir", f"{folder}/cache")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    from meshes import cpu_mesh

    events, cached = collections.Counter(), {}
    jax.monitoring.register_event_listener(lambda event, **_: events.update([event]))

    def visit(kind, arrays):
        export = jax.export.export(
            jax.jit(layer), platforms=("cpu", "cuda"), disabled_checks=nv.export_checks()
        )
        with simulation.is_enabled(False), nv.options(target="sm_90"):
            Path(folder, f"{name}-{kind}").write_bytes(export(*arrays).serialize(vjp_order=1))
        # A product that differs from the other process's in nothing but a constant.
        own = functools.partial(jnp.multiply, float(len(name)))
        for label, activation in ("same", jnp.tanh), ("other", own):
            events.clear()
            jax.jit(functools.partial(layer, activation=activation)).lower(*arrays).compile()
            cached[f"{kind} {label}"] = events["/jax/compilation_cache/cache_hits"]

    visit("single", operands())
    for kind in AxisType.Auto, AxisType.Explicit:
        with jax.set_mesh(mesh := cpu_mesh(kind)):
            visit(kind.name, placed(mesh))
    return cached


def distributed(address, index):
    """Two devices each, so that a sum over y crosses the processes."""
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    devices, found = np.reshape(jax.devices(), (2, 2)).T, {}
    for kind in AxisType.Auto, AxisType.Explicit:
        mesh = jax.sharding.Mesh(devices, ("x", "y"), axis_types=(kind,) * 2)

        def step(*arrays):
            y, pull_back = jax.vjp(layer, *arrays)
            return y, *pull_back(jnp.ones_like(y))

        with jax.set_mesh(mesh), nv.options(strict=True):
            results = jax.jit(step, out_shardings=P())(*placed(mesh))
        found[kind.name] = [np.asarray(x).tolist() for x in results]
    return found


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    simulation.install()
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
