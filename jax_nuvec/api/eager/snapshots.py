"""Describes a value, with all that its functions can read, and builds a copy from the description.

A description is hashable and holds no JAX array: those are set aside, and the copy takes others in
their places. The copy can reach nothing that its description lacks, so a program that was traced
from it is right for every value with that description.
"""

import enum
import functools
import struct
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jax_nuvec.api.eager.purity import is_from_library, is_pure, pure_code
from jax_nuvec.api.quantized.weight import QuantizedWeight

Description = tuple[Any, ...]
"""The name of a kind, and then its parts."""

# Beyond these, describing a value on every call would take too long.
_MOST_PARTS, _MOST_NUMPY_BYTES = 400, 1 << 16
_PLAIN = {type(None), type(...), bool, int, str, bytes}
_IMMUTABLE = np.dtype, jax.sharding.NamedSharding, jax.sharding.PartitionSpec, jax.lax.DotAlgorithm
_WITH_RULES = jax.custom_jvp, jax.custom_vjp
_JITTED = type(jax.jit(abs))
_ABOUT_A_FUNCTION = {"__annotations__", "__doc__", "__type_params__", "__wrapped__"}


class Indescribable(Exception):
    """The value could change without its description changing."""


class _Attributes:
    """Stands for a module or an object. Any use but reading the described attributes raises."""

    __bool__ = __eq__ = __hash__ = __repr__ = None  # type: ignore[assignment]


class Describer:
    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.codes: list[Any] = []
        """Of the user's functions: what stays the same when only their values change."""
        self._places: dict[int, int] = {}
        self._read: dict[int, set[str]] = {}
        self._parts = 0

    def describe(self, value: Any, attributes: tuple[str, ...] = ()) -> Description:
        """`attributes` are those that the code which holds the value reads, of any object."""
        kind = type(value)
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise Indescribable
        if kind in _PLAIN:
            return "itself", kind, value
        if kind is float:
            return "float", struct.pack("d", value)
        if kind is complex:
            return "complex", struct.pack("dd", value.real, value.imag)
        if isinstance(value, np.generic):
            return "scalar", *self._contents(value)
        is_constant = isinstance(value, enum.Enum) and is_from_library(kind.__module__)
        if is_constant or isinstance(value, _IMMUTABLE) or is_pure(value):
            return "itself", kind, value
        # Copies are as much the same object as the originals are, and a function may name itself.
        is_new = id(value) not in self._places
        place = self._places.setdefault(id(value), len(self._places))
        if is_new or (place in self._read and not self._read[place].issuperset(attributes)):
            return "object", place, self._object(value, attributes)
        return "again", place

    def operand(self, array: Any) -> Description:
        """An array that is given twice stays one, so that a product can see its symmetry."""
        for place, earlier in enumerate(self.arrays):
            if earlier is array and getattr(array, "ndim", 0) > 1:
                return "operand", place
        self.arrays.append(array)
        return "operand", len(self.arrays) - 1

    def _object(self, value: Any, attributes: tuple[str, ...]) -> Description:
        kind = type(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.ModuleType:
            return self._attributes(value, attributes)
        if kind is tuple or kind is list:
            return "sequence", kind, *[self.describe(x, attributes) for x in value]
        if kind is dict:
            return "dict", self._pairs(value.items(), attributes)
        if isinstance(value, jax.Array):
            return self.operand(value)
        if kind is QuantizedWeight:
            leaves, format = value.tree_flatten()
            return "quantized", format, *map(self.operand, leaves)
        if kind is np.ndarray:
            return "numpy", *self._contents(value)
        if kind is functools.partial and not vars(value):
            function, args = self.describe(value.func), tuple(map(self.describe, value.args))
            return "partial", function, args, self._pairs(value.keywords.items())
        if kind in _WITH_RULES:
            return "with rules", kind, self._fields(value)
        if kind is _JITTED:
            # It cannot be copied, since its options are private, so its arrays cannot be replaced.
            inner = Describer()
            inner._parts = self._parts
            wrapped = inner.describe(value.__wrapped__)
            if inner.arrays:
                raise Indescribable
            self.codes += [_JITTED, *inner.codes]
            return "jitted", weakref.ref(value), wrapped
        is_plain = kind.__new__ is object.__new__ and not is_from_library(kind.__module__)
        is_plain = is_plain and kind.__getattribute__ is object.__getattribute__
        if (is_plain or kind is types.SimpleNamespace) and not callable(value):
            return self._attributes(value, attributes)
        raise Indescribable

    def _contents(self, array: Any) -> Description:
        if array.nbytes > _MOST_NUMPY_BYTES or array.dtype.hasobject:
            raise Indescribable
        return array.dtype, array.shape, array.tobytes()

    def _pairs(self, pairs: Iterable[Any], attributes: tuple[str, ...] = ()) -> Description:
        return tuple([(self.describe(x), self.describe(y, attributes)) for x, y in pairs])

    def _fields(self, value: Any) -> Description:
        return self._pairs(x for x in vars(value).items() if x[0] not in _ABOUT_A_FUNCTION)

    def _attributes(self, value: Any, names: tuple[str, ...]) -> Description:
        held = getattr(value, "__dict__", {})
        read = self._read.setdefault(self._places[id(value)], set())
        is_new = not read
        read.update(names)
        found = [name for name in names if name in held]
        # A property or a method may read anything.
        in_class = (vars(kind)[x] for kind in type(value).__mro__ for x in names if x in vars(kind))
        if (is_new and not found) or any(hasattr(x, "__get__") for x in in_class):
            raise Indescribable
        return "attributes", *[(name, self.describe(held[name], names)) for name in found]

    def _function(self, function: Any) -> Description:
        scope = function.__globals__
        if is_from_library(scope.get("__name__")) or not (code := pure_code(function.__code__)):
            raise Indescribable
        self.codes.append(code)
        try:
            named = [scope[x] if x in scope else function.__builtins__[x] for x in code.globals]
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except (KeyError, ValueError):  # A name or a cell has no value yet.
            raise Indescribable from None
        values = function.__defaults__, function.__kwdefaults__, *cells, *named
        parts = [self.describe(x, code.attributes) for x in values]
        return "function", code, self._fields(function), *parts


class Builder:
    """Takes descriptions in the order in which one `Describer` made them."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self._arrays = arrays
        self._built: dict[int, Any] = {}

    def build(self, description: Description, place: int = -1) -> Any:
        match description:
            case "itself", _, value:
                return value
            case "float", bits:
                return struct.unpack("d", bits)[0]
            case "complex", bits:
                return complex(*struct.unpack("dd", bits))
            case "scalar", dtype, _, bits:
                return np.frombuffer(bits, dtype)[0]
            case "numpy", dtype, shape, bits:
                return np.frombuffer(bits, dtype).reshape(shape).copy()
            case "operand", index:
                return self._arrays[index]
            case "quantized", format, *leaves:
                return QuantizedWeight.tree_unflatten(format, list(map(self.build, leaves)))
            case "object", place, inner:
                return self._built.setdefault(place, self.build(inner, place))
            case "again", place:
                return self._built[place]
            case "sequence", kind, *items:
                return kind(map(self.build, items))
            case "dict", pairs:
                return self._dict(pairs)
            case "partial", function, args, keywords:
                return functools.partial(
                    self.build(function), *map(self.build, args), **self._dict(keywords)
                )
            case "jitted", reference, _:
                return reference()
            case "with rules", kind, fields:
                copy = self._built[place] = object.__new__(kind)
                vars(copy).update(self._dict(fields))
                return copy
            case "attributes", *fields:
                copy = self._built.setdefault(place, _Attributes())
                vars(copy).update({name: self.build(x) for name, x in fields})
                return copy
            case "function", code, fields, *parts:
                cells = tuple(types.CellType() for _ in code.original.co_freevars)
                copy = self._built[place] = types.FunctionType(code.original, {}, closure=cells)
                copy.__defaults__, copy.__kwdefaults__, *values = map(self.build, parts)
                for cell, value in zip(cells, values, strict=False):
                    cell.cell_contents = value
                copy.__globals__.update(zip(code.globals, values[len(cells) :], strict=True))
                vars(copy).update(self._dict(fields))
                return copy
        raise AssertionError(f"no description starts with {description[0]!r}")

    def _dict(self, pairs: Description) -> dict[Any, Any]:
        return {self.build(key): self.build(value) for key, value in pairs}
