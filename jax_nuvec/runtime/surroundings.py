"""Where the operands of the equation that is being lowered come from, and where its results go."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var, jaxprs_in_params
from jax.interpreters import mlir

# XLA drops these, or makes them bitcasts.
_VIEWS = {
    *("reshape", "broadcast_in_dim", "squeeze", "transpose", "copy", "stop_gradient", "name"),
    *("sharding_constraint", "reshard", "pvary", "nuvec_left_to_xla"),
}
# scan slices and stacks through jits with the last names.
_SLICES = {"dynamic_slice", "dynamic_index_in_dim"}
_UPDATES = {"dynamic_update_slice", "scatter", "dynamic_update_index_in_dim"}
# Their bodies belong to one equation, where a jit's may serve many with other readers.
_OWN_BODIES = "eval_jaxpr", "closed_call", "remat2", "nuvec_"
_CALLS = *_OWN_BODIES, "jit", "custom_jvp_call", "custom_vjp_call", "shard_map"
_DONATIONS = "tf.aliasing_output", "jax.buffer_donor"


class Level(NamedTuple):
    jaxpr: Any
    eqn: Any
    """Its equation that is being lowered."""
    read: Callable[[Any], Any]
    """Gives the value of a variable that an earlier equation defines."""
    environment: dict[Any, Any]
    """JAX's, which lasts as long as this lowering of the jaxpr."""

    def leave(self, eqn: Any, message: Any) -> None:
        """For the lowering of a later equation."""
        self.environment[eqn] = message

    @property
    def message(self) -> Any:
        return self.environment.get(self.eqn)

    def readers(self, var: Var) -> list[Any]:
        """An equation for each time that it is read, and None for each time that it is returned."""
        reading = [eqn for eqn in self.jaxpr.eqns for x in eqn.invars if x is var]
        return reading + [None for x in self.jaxpr.outvars if x is var]

    def writer(self, var: Any) -> Any:
        return next((eqn for eqn in self.jaxpr.eqns if any(x is var for x in eqn.outvars)), None)


def levels() -> list[Level]:
    """Innermost first. JAX does not tell a lowering rule, so they come from its frames."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    scopes = [x.f_locals for x in frames if x.f_code is mlir.jaxpr_subcomp.__code__]
    return [Level(*(scope[x] for x in ("jaxpr", "eqn", "read", "env"))) for scope in scopes]


def levels_of(ctx: Any) -> list[Level]:
    """Empty unless the rule with this context lowers the innermost equation, and in place."""
    found = levels() if len(ctx.module_context.platforms) == 1 else []
    return found if found and found[0].eqn.primitive is ctx.primitive else []


def _is_among(eqn: Any, names: set[str]) -> bool:
    return not names.isdisjoint([eqn.primitive.name, eqn.params.get("name")])


def uses(var: Var, around: Sequence[Level], *, through_jit: bool = False) -> Iterator[str]:
    """Each is "update", "read", or "unknown" where the value passes into another jaxpr.

    `through_jit` follows a jit's result into the caller that is being lowered.
    """
    level, *outer = around
    for eqn in filter(None, level.readers(var)):
        if eqn.primitive.name in _VIEWS:
            yield from uses(eqn.outvars[0], around, through_jit=through_jit)
        elif _is_among(eqn, _UPDATES):
            yield "update"
        else:
            yield "unknown" if any(jaxprs_in_params(eqn.params)) else "read"
    for place in (i for i, x in enumerate(level.jaxpr.outvars) if x is var):
        if not outer or (caller := outer[0].eqn).primitive.name == "while":
            yield "read"
        elif caller.primitive.name.startswith(_CALLS if through_jit else _OWN_BODIES):
            yield from uses(caller.outvars[place], outer, through_jit=through_jit)
        else:
            yield "unknown"


def _keeps_order(eqn: Any) -> bool:
    is_view = eqn.primitive.name in _VIEWS - {"transpose"} and not eqn.params.get("dimensions")
    is_view |= eqn.primitive.name == "squeeze"
    axes = list(eqn.params.get("broadcast_dimensions", ()))
    is_view &= axes == sorted(axes)
    return is_view and eqn.outvars[0].aval.size == eqn.invars[0].aval.size


def readers_in_order(var: Var, around: Sequence[Level]) -> Iterator[tuple[Level, Any]]:
    """As `Level.readers`, through reshapes, and out of the bodies that our primitives inline."""
    level, *outer = around
    for eqn in filter(None, level.readers(var)):
        if _keeps_order(eqn):
            yield from readers_in_order(eqn.outvars[0], around)
        else:
            yield level, eqn
    for place in (i for i, x in enumerate(level.jaxpr.outvars) if x is var):
        if outer and outer[0].eqn.primitive.name.startswith("nuvec_"):
            yield from readers_in_order(outer[0].eqn.outvars[place], outer)
        else:
            yield level, None


def _path_back(atom: Any, around: Sequence[Level]) -> Iterator[tuple[Any, Sequence[Level]]]:
    """The variable, and then each that it is a view of, through calls."""
    while isinstance(atom, Var):
        yield atom, around
        level, *outer = around
        if (writer := level.writer(atom)) is not None:
            atom = writer.invars[0] if writer.primitive.name in _VIEWS else None
        elif outer and outer[0].eqn.primitive.name.startswith(_CALLS):
            given = zip(level.jaxpr.invars[::-1], outer[0].eqn.invars[::-1], strict=False)
            atom, around = dict(given).get(atom), outer
        else:
            return


def stands_alone(around: Sequence[Level]) -> bool:
    """Whether nothing in the program reads an array, except this equation and views."""
    others = (eqn for level in around for eqn in level.jaxpr.eqns if eqn is not level.eqn)
    return all(eqn.primitive.name in _VIEWS for eqn in others if eqn.invars)


def is_in_loop(around: Sequence[Level]) -> bool:
    return any(level.eqn.primitive.name == "while" for level in around[1:])


def is_sliced_in_loop(atom: Any, around: Sequence[Level]) -> bool:
    """Whether it is one contiguous piece of a larger array, as a scanned weight is."""
    if not (path := list(_path_back(atom, around))):
        return False
    var, where = path[-1]
    if (writer := where[0].writer(var)) is None or not _is_among(writer, _SLICES):
        return False
    whole, piece = writer.invars[0].aval.shape, var.aval.shape
    return is_in_loop(where) and whole[1:] == piece[len(piece) + 1 - len(whole) :]


def _is_donated(value: Any) -> bool:
    """JAX may have wrapped an argument in an operation, which then hides its attributes."""
    if not isinstance(value.owner, mlir.ir.Block):
        return False
    attributes: Any = value.owner.owner.attributes
    place = mlir.ir.BlockArgument(value).arg_number
    return "arg_attrs" in attributes and any(
        x in attributes["arg_attrs"][place] for x in _DONATIONS
    )


def _origin_if_unshared(atom: Any, around: Sequence[Level]) -> tuple[Any, Sequence[Level]] | None:
    path = list(_path_back(atom, around))
    is_shared = any(len(where[0].readers(var)) > 1 for var, where in path)
    return path[-1] if path and not is_shared else None


def may_overwrite(atom: Any, around: Sequence[Level]) -> bool:
    """Whether it is a loop's carry or a donated argument that nothing else reads."""
    if not (origin := _origin_if_unshared(atom, around)):
        return False
    var, (level, *outer) = origin
    if var not in level.jaxpr.invars:
        return False
    if not outer:
        return _is_donated(level.read(var))
    loop = outer[0].eqn
    carried = len(loop.outvars) if loop.primitive.name == "while" else 0
    return var in level.jaxpr.invars[len(level.jaxpr.invars) - carried :]


def is_last_read(atom: Any, around: Sequence[Level]) -> bool:
    """Whether a product of ours has written it in this program, and nothing else reads it."""
    if not (origin := _origin_if_unshared(atom, around)):
        return False
    var, (level, *_) = origin
    return (writer := level.writer(var)) is not None and writer.primitive.name.startswith("nuvec_")


def is_expendable(atom: Any, around: Sequence[Level]) -> bool:
    """Whether `may_overwrite` holds, or the program has computed it and nothing else reads it."""
    if not (origin := _origin_if_unshared(atom, around)):
        return False
    var, (level, *_) = origin
    is_computed = level.writer(var) is not None and not is_sliced_in_loop(atom, around)
    return is_computed or may_overwrite(atom, around)
