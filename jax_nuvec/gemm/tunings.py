"""The winners that `autotune` found, in a JSON file keyed by device and problem.

`docs/tuning.md` specifies the format. Users keep these files, so every later release must read it.
"""

import contextlib
import functools
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jax_nuvec.gemm.matrix import Matrix
from jax_nuvec.gemm.methods import METHODS
from jax_nuvec.gemm.plan import Choice
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import Tile
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.files import write_atomically
from jax_nuvec.runtime.folders import data_folder

FORMAT_VERSION = 1
PATH_VARIABLE = "NUVEC_TUNINGS"
_COUNTS = "splits", "alignment", "cluster", "resident", "k_lanes"
_LATER_FLAGS = "ping_pong", "stream_k"

Tunings = dict[str, dict[str, Choice]]
"""By `device_key`, then by `problem_key`."""


class UnusableTunings(ValueError):
    pass


def _chosen_path() -> str:
    """An environment file may leave blanks, a carriage return or quotes around a value."""
    text = os.environ.get(PATH_VARIABLE, "").strip()
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1].strip() if is_quoted else text


def tunings_path() -> Path | None:
    """None in a process that has no home, unless the variable names a file."""
    if not (chosen := _chosen_path()):
        return (folder := data_folder()) and folder / "tunings.json"
    try:
        return Path(chosen).expanduser()
    except RuntimeError:
        raise ValueError(
            f"{PATH_VARIABLE} is {chosen!r}, but {Path(chosen).parts[0]!r} names no home folder:"
            " give the whole path, or start with ~/ for your own home"
        ) from None


def device_key(device: Device) -> str:
    """Times taken on a stand-in, or on a part of a card, say nothing of the real, whole one."""
    name = device.name if device.runs_on is None else f"{device.name} on sm_{device.runs_on}"
    return f"{name} with {device.multiprocessors} SMs" if device.leaves_sms_free else name


def problem_key(problem: Problem, *, batch_invariant: bool) -> str:
    def described(matrix: Matrix) -> str:
        strides = matrix.row_stride, matrix.column_stride, *matrix.batch_strides
        return f"{matrix.dtype}{'*' * matrix.conjugated}({','.join(map(str, strides))})"

    sizes = "x".join(map(str, (*problem.batch, problem.m, problem.n, problem.k)))
    matrices = map(described, (problem.a, problem.b, problem.result, *problem.inputs))
    is_saving = len(problem.outputs) > 1
    traits = {"gated": problem.gate, "saving": is_saving, "invariant": batch_invariant}
    traits |= {"ragged-m": problem.is_ragged_in_m, "ragged-k": problem.is_ragged_in_k}
    if problem.symmetry:
        traits |= {"symmetric": True, "one-array": problem.a.buffer == problem.b.buffer}
    return " ".join([sizes, *matrices, problem.accuracy.value, *filter(traits.get, traits)])


def _object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object")
    return value


def encode_choice(choice: Choice) -> dict[str, Any]:
    entry = choice._asdict() | {"method": choice.method.name, "tile": list(choice.tile)}
    # Release 0.1.0 would refuse the whole file for a field that it does not know.
    return {name: x for name, x in entry.items() if x or name not in _LATER_FLAGS}


def decode_choice(entry: dict[str, Any]) -> Choice:
    tile, method, _ = entry["tile"], entry["method"], entry["kernel"]
    if unknown := entry.keys() - set(Choice._fields):
        raise ValueError(f"{min(unknown)!r} is not a field")
    if not (isinstance(tile, list) and len(tile) == len(Tile._fields)):
        raise ValueError("tile must list three sizes")
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}; got {method!r}")
    choice = Choice(**{**entry, "method": METHODS[method], "tile": Tile(*tile)})
    counts = *choice.tile, *(getattr(choice, name) for name in _COUNTS)
    if not all(type(count) is int and count > 0 for count in counts):
        raise ValueError("sizes and counts must be positive integers")
    if not (type(choice.kernel) is str and type(choice.swapped) is bool):
        raise ValueError("kernel must be a string, and swapped true or false")
    for name in _LATER_FLAGS:
        if type(getattr(choice, name)) is not bool:
            raise ValueError(f"{name} must be true or false")
    return choice


def _decode(content: bytes) -> Tunings:
    """`json.loads` tells the UTF encodings apart itself, with or without a byte-order mark."""
    place = ""
    try:
        document = _object(json.loads(content), "the file")
        if (version := document["version"]) != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {version!r} and this release reads {FORMAT_VERSION}"
            )
        tunings: Tunings = {}
        for device, entries in _object(document["devices"], "devices").items():
            for key, entry in _object(entries, repr(device)).items():
                place = f" in the entry {key!r}"
                tunings.setdefault(device, {})[key] = decode_choice(_object(entry, "the plan"))
            place = ""
    except KeyError as error:
        raise UnusableTunings(f"{error} is missing{place}") from error
    except (ValueError, RecursionError) as error:
        raise UnusableTunings(f"{error}{place}") from error
    return tunings


def _encode(tunings: Tunings) -> str:
    devices = {
        device: {key: encode_choice(choice) for key, choice in entries.items()}
        for device, entries in tunings.items()
    }
    text = json.dumps({"version": FORMAT_VERSION, "devices": devices}, indent=1, sort_keys=True)
    return text + "\n"


def _read(path: Path) -> Tunings:
    try:
        return _decode(path.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UnusableTunings(error.strerror) from error


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


@functools.lru_cache(maxsize=4)
def _read_or_warn(path: Path, stamp: object) -> Tunings:
    # A missing file is usual before the first tuning, but a missing folder is more often a slip.
    if _chosen_path() and not os.path.isdir(path.parent):
        _warn_once(
            f"{PATH_VARIABLE} names {path}, whose folder does not exist, so jax_nuvec has no"
            " tunings. Mend the path, unless autotune is to create it."
        )
        return {}
    try:
        return _read(path)
    except UnusableTunings as error:
        origin = f" (set by {PATH_VARIABLE})" if _chosen_path() else ""
        warnings.warn(f"jax_nuvec ignores the tunings in {path}: {error}{origin}", stacklevel=1)
        return {}


def _saved(path: Path | None) -> Tunings:
    if path is None:
        return {}
    stamp = None
    with contextlib.suppress(OSError):
        status = path.stat()
        stamp = status.st_ino, status.st_mtime_ns, status.st_size
    return _read_or_warn(path, stamp)


# Tunings that could not be written to a file. They last until the process ends.
_unsaved: dict[Path | None, Tunings] = {}


def stored_choice(device_name: str, key: str) -> Choice | None:
    path = tunings_path()
    unsaved, saved = _unsaved.get(path, {}), _saved(path)
    return unsaved.get(device_name, {}).get(key) or saved.get(device_name, {}).get(key)


def snapshot() -> bytes:
    """Changes whenever `stored_choice` may answer differently."""
    content = b""
    if path := tunings_path():
        with contextlib.suppress(OSError):
            content = path.read_bytes()
    return content + _encode(_unsaved.get(path, {})).encode()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Locks the folder, since the file itself is replaced."""
    import fcntl  # Not on Windows, where there is no kernel to tune either.

    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def _keep_unsaved(
    path: Path | None, device_name: str, winners: Mapping[str, Choice], warning: str
) -> None:
    _unsaved.setdefault(path, {}).setdefault(device_name, {}).update(winners)
    warnings.warn(warning, stacklevel=1)


def store(device_name: str, winners: Mapping[str, Choice]) -> None:
    """Merges the winners into the file, atomically. A file that cannot be read is left as it is."""
    if (path := tunings_path()) is None:
        warning = (
            "jax_nuvec keeps the new tunings for this process only, since it has no home folder."
            f" Set {PATH_VARIABLE} to a file to store them."
        )
        return _keep_unsaved(path, device_name, winners, warning)
    try:
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target):
            tunings = _read(target)
            tunings.setdefault(device_name, {}).update(winners)
            write_atomically(target, _encode(tunings).encode())
    except (OSError, UnusableTunings) as error:
        warning = (
            f"jax_nuvec leaves {path} as it is, and keeps the new tunings for this process only:"
            f" {error}. Mend or remove the file, or set {PATH_VARIABLE} to another."
        )
        _keep_unsaved(path, device_name, winners, warning)
    else:
        for key in winners:
            _unsaved.get(path, {}).get(device_name, {}).pop(key, None)
