"""Compiles the emulator's runtime and the kernels into shared libraries, cached on disk."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import platformdirs

from emulation.translation import entry_point, translate

CACHE_VARIABLE = "NUVEC_EMULATION_CACHE"

_HERE = Path(__file__).parent
_NATIVE = _HERE / "native"
_COMPILER = os.environ.get("CXX", "g++")
_FLAGS = "-std=c++20 -shared -fPIC -pipe -fno-exceptions -fno-strict-aliasing -ffp-contract=off"
_RUNTIME_FLAGS = "-O2 -fno-semantic-interposition -Wall"
# The sanitisers only insert calls; native/memory.cc defines what they call.
_KERNEL_FLAGS = (
    "-O0 -w -Wno-narrowing -nostdlib -fvisibility=hidden -fno-plt -ftrivial-auto-var-init=pattern"
    " -fsanitize=kernel-address,integer-divide-by-zero,bounds --param=asan-stack=0"
    " --param=asan-globals=0 --param=asan-instrumentation-with-call-threshold=0"
)


def _compiler(source, *arguments):
    command = [_COMPILER, "-x", "c++", "-", "-x", "none", f"-I{_NATIVE}", *arguments]
    done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{_COMPILER} failed:\n{done.stderr[:4000]}")
    return done.stdout


def _digest(*texts):
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:24]


def _build(name, make_source, *arguments):
    folder = os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_path("jax_nuvec_emulation")
    path = Path(folder, f"{name}.so").absolute()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Other processes may be building the same library.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            unfinished = Path(scratch, path.name)
            _compiler(make_source(), *_FLAGS.split(), *arguments, "-o", unfinished)
            unfinished.replace(path)
    return path


@functools.cache
def _runtime_path():
    files = sorted(_NATIVE.iterdir())
    name = _digest(_COMPILER, _FLAGS, _RUNTIME_FLAGS, *(x.read_text() for x in files))
    source = "".join(f'#include "{x.name}"\n' for x in files if x.suffix == ".cc")
    return _build(f"runtime-{name}", lambda: source, *_RUNTIME_FLAGS.split())


@functools.cache
def runtime():
    return ctypes.CDLL(str(_runtime_path()))


@functools.cache
def kernel_library(kernel):
    def make_source():
        expanded = _compiler(kernel.source, "-std=c++20", "-E", "-P")
        return f'#include "builtins.h"\n{translate(expanded)}{entry_point(expanded, kernel.name)}'

    translator = ((_HERE / x).read_text() for x in ("translation.py", "instructions.py"))
    name = _digest(kernel.source, _KERNEL_FLAGS, str(_runtime_path()), *translator)
    return ctypes.CDLL(str(_build(name, make_source, *_KERNEL_FLAGS.split(), _runtime_path())))
