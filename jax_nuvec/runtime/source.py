"""Assembles one self-contained translation unit from the files in kernels/ and generated parts."""

import functools
import importlib.resources
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from jax_nuvec.runtime.arguments import Members, Struct, declare_members, fields_of, walk
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Kernel, Launch, argument_bytes

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)

Settings = dict[str, bool | int | np.int64 | str]
"""Constants, and the names of types."""


class Component(NamedTuple):
    """What one feature adds to a kernel."""

    members: Members
    """Of `struct Arguments`, which "generated/arguments.cuh" defines."""
    settings: Settings
    """They become "generated/config.cuh"."""
    sources: Mapping[str, str] = MappingProxyType({})
    """Each becomes "generated/<name>.cuh"."""


class Grid(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1


@functools.cache
def _read(name: str) -> str:
    text = importlib.resources.files("jax_nuvec").joinpath("kernels", name).read_text("utf-8")
    return text.replace("#pragma once", "")


def expand_includes(file: str, generated: Mapping[str, str]) -> str:
    """The file's text, with each header in place of its first `#include`."""
    included: set[str] = set()

    def expand(include: str) -> str:
        if include in included:
            return ""
        included.add(include)
        text = generated[include] if include in generated else _read(include)
        return _INCLUDE.sub(lambda match: expand(match[1]), text)

    return expand(file)


def _headers(arguments: Struct, settings: Settings) -> dict[str, str]:
    config = ['#include "ptx/complex.cuh"', "#define MEMBERS_OF(name) name##_MEMBERS"]
    for name, value in settings.items():
        kind = "i64" if isinstance(value, np.int64) else type(value).__name__
        constant = f"[[maybe_unused]] constexpr {kind} {name} = {str(value).lower()};"
        config.append(f"using {name} = {value};" if isinstance(value, str) else constant)
    structs = [x for _, x in walk(arguments) if isinstance(x, Struct)]
    config += (f"#define {x.type.split('<')[0]}_MEMBERS {declare_members(x)}" for x in structs)
    includes = "".join(f'#include "{x.header}"\n' for x in structs if x.header)
    # Some kernels spend more on addresses than on arithmetic, unless their sizes are constants.
    sizes = "".join(f"{path} = {x}; " for path, x in walk(arguments) if isinstance(x, int))
    return {
        "config": "\n".join(dict.fromkeys(config)),
        "arguments": f"{includes}struct Arguments {{ MEMBERS_OF(Arguments); }};",
        "sizes": f"inline Arguments with_constant_sizes(Arguments args) {{ {sizes}return args; }}",
    }


def make_launch(file: str, name: str, device: Device, grid: Grid, *components: Component) -> Launch:
    """The members are packed in the components' order, and a later setting replaces an earlier."""
    arguments = Struct("Arguments", {k: v for x in components for k, v in x.members.items()})
    is_dependent = device.capabilities.has_dependent_launch
    settings: Settings = {
        "THREADS": grid.threads,
        "CLUSTER": grid.cluster,
        "HAS_DEPENDENT_LAUNCH": is_dependent,
        "LAUNCHES_DEPENDENTS": False,
        **{k: v for x in components for k, v in x.settings.items()},
    }
    sources = _headers(arguments, settings), *(x.sources for x in components)
    generated = {f"generated/{k}.cuh": v for x in sources for k, v in x.items()}
    fields = fields_of(arguments)
    source = (
        f"#define KERNEL_NAME {name}\n{expand_includes(file, generated)}\n"
        f'static_assert(sizeof(Arguments) == {argument_bytes(fields)}, "packed by the launcher");\n'
    )
    return Launch(Kernel(name, source, device.compiled_for), fields, *grid, is_dependent)
