"""Meshes of CPU devices, and what a program moves between them."""

import collections
import math
import re
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

AXIS_TYPES = AxisType.Auto, AxisType.Explicit
QUICKLY = {"xla_backend_optimization_level": 0}
_COLLECTIVE = re.compile(
    r"= (?P<types>.*?) (?P<kind>all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)"
    r"(?:-start)?\((?P<rest>.*)"
)
_GROUPS = re.compile(r"replica_groups=(?:\{\{([\d,]+)\}|\[\d+,(\d+)\]|mesh\[(.*?)\].*? \{(.*?)\})")


def cpu_mesh(axis_type):
    return Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"), axis_types=(axis_type,) * 2)


def place(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, jax.P(*spec)))


def compile_and_watch(lowered):
    """The executable, and its HLO as partitioned: later the CPU widens every bf16 collective."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"}
        compiled = lowered.compile(QUICKLY | options)
        (dump,) = Path(folder).glob("*after_spmd-partitioning*")
        return compiled, dump.read_text()


def _group_size(text):
    listed, iota, mesh, axes = _GROUPS.search(text).groups()
    if mesh:
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh))
        used = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", axes)
        return math.prod(int(part or sizes[name]) for name, part in used)
    return int(iota) if iota else listed.count(",") + 1


def traffic(hlo):
    """Bytes that a device receives, by kind of collective, if each is a ring."""
    received = collections.Counter()
    for match in _COLLECTIVE.finditer(hlo):
        kind, arrays = match["kind"], re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", match["types"])
        size = sum(
            int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
            for bits, shape in arrays
        )
        if kind != "collective-permute":
            group = _group_size(match["rest"])
            size *= {"all-reduce": 2, "reduce-scatter": group}.get(kind, 1) * (1 - 1 / group)
        received[kind] += size
    return dict(received)
