"""Where an equation stands in a program: its scope, source, phase and repeats."""

import math
import sysconfig
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn

from jax_nuvec.jaxprs.rewriting import parameters_of
from jax_nuvec.ops.base.records import Record

_NEVER_THE_USERS = f"{Path(jax.__file__).parent}/", f"{Path(__file__).parents[1]}/"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + "/", "<frozen "
_NO_NAMES = source_info_util.new_name_stack()
# Elements of a name stack. A scope that a user has named "jvp" is of another type.
_JVP, _TRANSPOSE = (_NO_NAMES.transform(name).stack[0] for name in ("jvp", "transpose"))
_RECOMPUTED = "rematted_computation"


def _is_installed(file: str) -> bool:
    is_in_a_package = "/site-packages/" in file or "/dist-packages/" in file
    return is_in_a_package or file.startswith(_STANDARD_LIBRARY)


@dataclass(frozen=True)
class Site:
    phase: str | None = None
    repeats: int = 1
    shards: int = 1
    names: source_info_util.NameStack = _NO_NAMES
    tracebacks: tuple[Any, ...] = field(default=(), repr=False)
    """Innermost first. JAX ends each at the jit around it."""

    @classmethod
    def of_caller(cls) -> "Site":
        return cls(tracebacks=(source_info_util.current().traceback,))

    def of(self, eqn: JaxprEqn) -> "Site":
        """For an equation of the jaxpr that stands here."""
        names, traceback, phase = eqn.source_info.name_stack, eqn.source_info.traceback, self.phase
        for name in names.stack:
            if type(name) is type(_JVP) and name in (_JVP, _TRANSPOSE):
                phase = "backward" if name == _TRANSPOSE else phase or "forward"
            elif name.name == _RECOMPUTED:
                phase = "forward"
        return replace(
            self, phase=phase, names=self.names + names, tracebacks=(traceback, *self.tracebacks)
        )

    def inside(self, eqn: JaxprEqn) -> "Site":
        """For the jaxprs of the equation that stands here."""
        params = parameters_of(eqn)
        if eqn.primitive.name == "shard_map":
            sizes = (params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
            return replace(self, shards=self.shards * math.prod(sizes))
        is_scan = {"length", "unroll"} <= params.keys()
        return replace(self, repeats=self.repeats * params["length"]) if is_scan else self

    @property
    def source(self) -> str | None:
        """The innermost line outside installed packages, or else that of a library such as Flax."""
        frames = (frame for x in self.tracebacks if x for frame in x.frames)
        outside = [frame for frame in frames if not frame.file_name.startswith(_NEVER_THE_USERS)]
        frame = min(outside, key=lambda frame: _is_installed(frame.file_name), default=None)
        return frame and f"{frame.file_name}:{frame.line_num}"

    def placed(self, record: Record) -> Record:
        return replace(
            record,
            scope=str(self.names),
            source=self.source,
            phase=self.phase,
            repeats=record.repeats * self.repeats,
            _shards=record._shards * self.shards,
        )


def _outermost_function(eqn: JaxprEqn) -> Any:
    frames: list[Any] = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
    return [(frame.file_name, frame.function_name) for frame in frames[-1:]]


def with_hoisted_names(jaxpr: Jaxpr) -> Jaxpr:
    """Differentiating a scan hoists its invariant equations, without the scan's name stack.

    Their tracebacks start in the scan's body, where the others start in this jaxpr's function.
    """
    eqns, scan = [], None
    for eqn in reversed(jaxpr.eqns):
        if Site().of(eqn).phase:
            scan = eqn if eqn.primitive.name == "scan" else scan
        elif scan and _outermost_function(eqn) not in ([], _outermost_function(scan)):
            names = scan.source_info.name_stack + eqn.source_info.name_stack
            eqn = eqn.replace(source_info=eqn.source_info.replace(name_stack=names))
        eqns.append(eqn)
    return jaxpr.replace(eqns=eqns[::-1]) if scan else jaxpr
