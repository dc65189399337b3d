"""Writes the values of one jaxpr in index notation, an equation at a time.

Equal terms are equal arrays but for rounding, since the order of their factors is ignored.
"""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jax_nuvec.ops.base.contraction import Contraction
from jax_nuvec.ops.dot.primitive import product_p
from jax_nuvec.transforms.accelerate import factors
from jax_nuvec.transforms.accelerate.factors import REAL, Factor, Source, Swap, Term

# Longer products become one source, so that each equation takes a bounded time.
_MOST_FACTORS = 8
_IDENTITIES = {"copy", "stop_gradient", "name", "sharding_constraint", "reshard", "pvary"}
_COMMUTATIVE = {"add", "add_any", "mul", "max", "min", "eq", "ne", "and", "or", "xor"}
# `complex(x, imag(z))`, as a function of x and z.
_WITH_IMAG_OF = "with_imag_of"
# f(conj(z)) is conj(f(z)). That fails on a branch cut, as of `sqrt` and `log`.
_COMMUTE_WITH_CONJ = {
    *("add", "add_any", "sub", "mul", "div", "neg", "square", "integer_pow", "sign", "abs", "real"),
    *("exp", "exp2", "expm1", "logistic", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("eq", "ne", "select_n", "convert_element_type"),
}
_ELEMENT_WISE = {
    *_COMMUTATIVE,
    *_COMMUTE_WITH_CONJ,
    *("sqrt", "rsqrt", "cbrt", "pow", "log", "log1p", "erf", "erfc", "erf_inv", "lgamma"),
    *("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"),
    *("floor", "ceil", "round", "rem", "clamp", "reduce_precision"),
    *("lt", "le", "gt", "ge", "not", "is_finite"),
}
# Narrowest first. Products in other types wrap or saturate, and so depend on their order.
_WIDTHS = {"bfloat16": 0, "float16": 0, "float32": 1, "float64": 2, "complex64": 1, "complex128": 2}
_WIDTH_OF = {jnp.dtype(name): width for name, width in _WIDTHS.items()}


def _holds(wide: Any, narrow: Any) -> bool:
    """Whether a cast between these types changes no value."""
    if wide.dtype == narrow.dtype:
        return True
    if wide.dtype not in _WIDTH_OF or narrow.dtype not in _WIDTH_OF:
        return False
    gain = _WIDTH_OF[wide.dtype] - _WIDTH_OF[narrow.dtype]
    if factors.is_complex(wide):
        return gain >= 0
    return gain > 0 and not factors.is_complex(narrow)


def _is_integer_zero(atom: Any) -> bool:
    is_scalar = not isinstance(atom, Var) and not atom.aval.shape
    return is_scalar and jnp.issubdtype(atom.aval.dtype, jnp.integer) and int(atom.val) == 0


def _long_sizes(aval: Any) -> list[int]:
    return [size for size in aval.shape if size != 1]


def contraction_of(dot: Any) -> Contraction:
    if dot.primitive is product_p:
        return dot.params["product"].contraction
    ranks = dot.invars[0].aval.ndim, dot.invars[1].aval.ndim
    return Contraction.from_dimension_numbers(*ranks, dot.params["dimension_numbers"])


class Terms:
    """By variable. One that has not been given a term is an array of which nothing is known."""

    def __init__(self, given: Mapping[Var, Term]) -> None:
        self._terms = dict(given)
        taken = (factor.source.number for term in given.values() for factor in term)
        self.numbers = itertools.count(max(taken, default=-1) + 1)
        # The same operation on the same operands gives the same source.
        self._sources: dict[Hashable, Source] = {}
        # For the real or imaginary part of an array, which part it is, and the array.
        self._parts: dict[Source, tuple[str, Term]] = {}

    def __getitem__(self, atom: Any) -> Term:
        if not isinstance(atom, Var):
            if atom.aval.shape or not jnp.issubdtype(atom.aval.dtype, jnp.number):
                return self.new(atom.aval)
            return self._scalar(np.asarray(atom.val).item(), atom.aval)
        if atom not in self._terms:
            self._terms[atom] = self.new(atom.aval)
        return self._terms[atom]

    def __setitem__(self, var: Var, term: Term) -> None:
        self._terms[var] = term

    def new(self, aval: Any, symmetries: Iterable[Swap] = ()) -> Term:
        """Equal to no other."""
        return factors.whole(next(self.numbers), aval, factors.long_axes(aval), symmetries)

    def _leaf(self, key: Hashable, indices: tuple[int, ...], *, is_real: bool = True) -> Term:
        source = Source(next(self.numbers), (REAL,) if is_real else ())
        return (Factor(self._sources.setdefault(key, source), indices),)

    def _scalar(self, value: complex, aval: Any) -> Term:
        return self._leaf((repr(value), aval.dtype), (), is_real=value.imag == 0)

    def _applied(self, name: str, details: Hashable, operands: Sequence[Term], aval: Any) -> Term:
        """An element-wise function of the operands, summed over the indices past `aval`'s axes."""
        indices = factors.indices_in(operands)
        axes = tuple(i for i in indices if i < aval.ndim)
        places = {index: place for place, index in enumerate(indices)}
        key = name, details, aval.dtype, *(factors.reindexed(x, places) for x in operands)
        key += tuple(map(places.get, axes))
        if key not in self._sources:
            commutes = name in _COMMUTE_WITH_CONJ or name == _WITH_IMAG_OF
            is_real = all(map(factors.is_real, operands))
            may_conjugate = commutes and (factors.is_complex(aval) or not is_real)
            symmetries = [
                swap
                for swap in factors.possible_swaps(aval, axes, may_conjugate=may_conjugate)
                if factors.is_unchanged(operands, swap, in_any_order=name in _COMMUTATIVE)
            ]
            self._sources[key] = factors.whole(next(self.numbers), aval, axes, symmetries)[0].source
        return (Factor(self._sources[key], axes),)

    def summand(self, dot: Any) -> Term | None:
        """What a product sums. The result's axes are its first indices."""
        (a, b), result, labels = dot.invars[:2], dot.outvars[0].aval, contraction_of(dot)
        # lax may first cast the operands to the result's type, which must then only round them.
        has_complex = factors.is_complex(a.aval) or factors.is_complex(b.aval)
        if result.dtype not in _WIDTH_OF or (has_complex and not factors.is_complex(result)):
            return None
        place = (*labels.result, *labels.summed).index
        left = factors.reindexed(self[a], list(map(place, labels.a)))
        return left + factors.reindexed(self[b], list(map(place, labels.b)))

    def _of_product(self, dot: Any) -> Term | None:
        product, aval = dot.params.get("product"), dot.outvars[0].aval
        if (product and product.has_gate) or (summand := self.summand(dot)) is None:
            return None
        precision = product.precision if product else dot.params["precision"]
        details = contraction_of(dot), dot.invars[0].aval.shape, precision
        sums = self._applied("add", details, [summand], aval)
        if not product or product.epilogue.is_identity:
            return sums
        inputs = [self[x] for x in dot.invars[2:]]
        return self._applied("epilogue", object(), [sums, *inputs], aval)

    def _of_view(self, eqn: Any) -> Term:
        name, params, aval = eqn.primitive.name, eqn.params, eqn.outvars[0].aval
        term, old = self[eqn.invars[0]], eqn.invars[0].aval
        if name == "transpose":
            return factors.reindexed(term, {int(x): i for i, x in enumerate(params["permutation"])})
        if name == "broadcast_in_dim":
            return factors.reindexed(term, list(map(int, params["broadcast_dimensions"])))
        keeps_order = name == "squeeze" or (name == "reshape" and params["dimensions"] is None)
        if keeps_order and _long_sizes(old) == _long_sizes(aval):
            pairs = zip(factors.long_axes(old), factors.long_axes(aval), strict=True)
            return factors.reindexed(term, dict(pairs))
        key = name, term, old.shape, *params.items()
        return self._leaf(key, factors.long_axes(aval), is_real=factors.is_real(term))

    def _of_element_wise(self, eqn: Any) -> Term:
        name, aval = eqn.primitive.name, eqn.outvars[0].aval
        operands = [self[x] for x in eqn.invars]
        if name == "convert_element_type" and _holds(aval, eqn.invars[0].aval):
            return operands[0]
        # As `jnp.eye` adds its offset.
        if name == "add" and _is_integer_zero(eqn.invars[1]):
            return operands[0]
        is_product = name in ("mul", "div", "neg") and sum(map(len, operands)) < _MOST_FACTORS
        is_alike = all(x.aval.dtype == aval.dtype for x in eqn.invars)
        if not (is_product and is_alike and aval.dtype in _WIDTH_OF):
            return self._applied(name, tuple(eqn.params.items()), operands, aval)
        if name == "div":
            return operands[0] + self._applied("div", "reciprocal", operands[1:], aval)
        return operands[0] + (self._scalar(-1, aval) if name == "neg" else operands[1])

    def _of_part(self, eqn: Any) -> Term:
        name, whole = eqn.primitive.name, self[eqn.invars[0]]
        (part,) = self._applied(name, (), [whole], eqn.outvars[0].aval)
        places = {index: place for place, index in enumerate(part.indices)}
        self._parts[part.source] = name, factors.reindexed(whole, places)
        return (part,)

    def _with_part(self, name: str, term: Term) -> Term:
        """A complex term whose part of this name is `term`. Empty if none is known."""
        for place, factor in enumerate(term):
            part, whole = self._parts.get(factor.source, (None, ()))
            if part == name:
                return term[:place] + factors.reindexed(whole, factor.indices) + term[place + 1 :]
        return ()

    def _of_complex(self, eqn: Any) -> Term:
        """From JAX 0.12 on, arithmetic between real and complex arrays works on the two parts."""
        real, imag = (self[x] for x in eqn.invars)
        if not (whole := self._with_part("imag", imag)):
            return self._of_element_wise(eqn)
        if whole == self._with_part("real", real) and len(whole) <= _MOST_FACTORS:
            return whole
        return self._applied(_WITH_IMAG_OF, (), [real, whole], eqn.outvars[0].aval)

    def follow(self, eqn: Any) -> None:
        """The results of an equation that is not understood are equal to nothing else."""
        name, term = eqn.primitive.name, None
        if name in ("real", "imag"):
            term = self._of_part(eqn)
        elif name == "complex":
            term = self._of_complex(eqn)
        elif name in _ELEMENT_WISE:
            term = self._of_element_wise(eqn)
        elif name in ("transpose", "broadcast_in_dim", "squeeze", "reshape", "slice"):
            term = self._of_view(eqn)
        elif name == "dot_general" or eqn.primitive is product_p:
            term = self._of_product(eqn)
        elif name in _IDENTITIES:
            term = self[eqn.invars[0]]
        elif name == "conj":
            term = factors.conjugated(self[eqn.invars[0]])
        elif name == "iota" and eqn.params["dimension"] in factors.long_axes(eqn.outvars[0].aval):
            axis, aval = eqn.params["dimension"], eqn.outvars[0].aval
            term = self._leaf((name, aval.dtype, aval.shape[axis]), (axis,))
        if term is not None:
            self[eqn.outvars[0]] = term
