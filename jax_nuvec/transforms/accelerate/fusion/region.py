"""What one product stands in for, starting with a dot and the views of its operands and result."""

from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jax_nuvec.epilogue.translation import FLOATS
from jax_nuvec.ops.base.contraction import Contraction, Labels
from jax_nuvec.ops.ragged.fused import CONTRACTIONS
from jax_nuvec.transforms.accelerate.fusion.graph import Graph, is_mark, is_whole
from jax_nuvec.transforms.lax_products import is_ragged, ragged_form, why_left

_DEFAULT_PRECISIONS = None, (lax.Precision.DEFAULT,) * 2


class Halves(NamedTuple):
    """Of a product whose result is cut in two."""

    label: int
    """Of the axis that is cut, which is one of b's."""
    values: tuple[Any, Any]
    """They lack that axis if it has size 2 and the program drops it."""
    before: list[int]
    """The equations between the product and the cut: marks, and additions of a bias."""


class Region(NamedTuple):
    """Equations are named by their places in the jaxpr."""

    operands: tuple[Any, ...]
    """`a`, `b`, and a gate's weight if it is another array."""
    contraction: Contraction
    acc: Any
    """The variable that holds the product, after its transposes."""
    members: list[int]
    """What it replaces: first a dot, and also whatever defines one of its results."""
    results: tuple[Any, ...]
    epilogue: tuple[int, ...] = ()
    """With the equations that feed it, which others may read too."""
    gate: Any = None
    """The second weight's `acc`."""
    halves: Halves | None = None
    joined: Any = None
    """The variable that stands for the first two results, side by side along their last axis."""
    sizes: Any = None
    """Of the groups, if the product is ragged."""

    @property
    def accs(self) -> tuple[Any, ...]:
        """What the epilogue starts from."""
        return self.halves.values if self.halves else (self.acc, *filter(None, [self.gate]))

    @property
    def is_ragged(self) -> bool:
        return self.sizes is not None

    @property
    def defines(self) -> list[Any]:
        return [self.joined, *self.results[2:]] if self.joined else list(self.results)

    def inputs(self, graph: Graph) -> list[Any]:
        return graph.inputs_of(self.epilogue, *self.accs)

    def biases(self, graph: Graph) -> list[Any]:
        """What is added to a packed product before it is cut."""
        return graph.inputs_of(self.halves.before, self.acc) if self.halves else []

    def reads(self, graph: Graph) -> list[Any]:
        return [
            *self.operands,
            *self.biases(graph),
            *self.inputs(graph),
            *[self.sizes] * self.is_ragged,
        ]


def _untransposed(graph: Graph, atom: Any, labels: Labels) -> tuple[Any, Labels]:
    while (index := graph.writer(atom)) is not None and graph.name(index) == "transpose":
        order = graph.eqns[index].params["permutation"]
        labels = tuple(labels[order.index(axis)] for axis in range(len(order)))
        (atom,) = graph.eqns[index].invars
    return atom, labels


def _before_cast(graph: Graph, atom: Any, labels: Labels) -> tuple[Any, Labels]:
    """The array of which an operand is a cast, or else the operand."""
    source, own = atom, labels
    while (index := graph.writer(source)) is not None and graph.name(index) == "conj":
        source, own = _untransposed(graph, graph.eqns[index].invars[0], own)
    is_cast = index is not None and graph.name(index) == "convert_element_type"
    if index is None or not is_cast or graph.eqns[index].params["sharding"] is not None:
        return atom, labels
    return _untransposed(graph, graph.eqns[index].invars[0], own)


def starts_a_region(graph: Graph, index: int | None) -> bool:
    """A ragged product does unless it is a weight's gradient, or is on an explicit mesh."""
    if index is None or graph.name(index) != "ragged_dot_general":
        return graph.name(index) == "dot_general"
    dot = graph.eqns[index]
    is_plain = why_left(dot) is None and not dot.outvars[0].aval.sharding.mesh.explicit_axes
    return is_plain and ragged_form(dot) in CONTRACTIONS


def bare_region(graph: Graph, index: int) -> Region:
    """The dot at this place, with the transposes around it and a cast to complex before it."""
    dot = graph.eqns[index]
    if is_ragged(dot):
        (*factors, sizes), (acc,) = dot.invars, dot.outvars
        return Region(
            (*factors,), CONTRACTIONS[ragged_form(dot)], acc, [index], (acc,), sizes=sizes
        )
    ranks = (x.aval.ndim for x in dot.invars)
    labels = Contraction.from_dimension_numbers(*ranks, dot.params["dimension_numbers"])  # type: ignore[call-arg]
    sides = [_untransposed(graph, *x) for x in zip(dot.invars, labels, strict=False)]
    # One operand stays complex, as the result is.
    for side in 0, 1:
        real = _before_cast(graph, *sides[side])
        if real[0].aval.dtype == np.float32 and all(x.aval.dtype == np.complex64 for x, _ in sides):
            sides[side] = real
    members, acc, order = [index], dot.outvars[0], labels.result
    while list(map(graph.name, graph.readers[acc])) == ["transpose"]:
        members += graph.readers[acc]
        acc = graph.result(members[-1])
        order = tuple(order[axis] for axis in graph.eqns[members[-1]].params["permutation"])
    (a, a_labels), (b, b_labels) = sides
    return Region((a, b), Contraction(a_labels, b_labels, order), acc, members, (acc,))


def with_narrow_operands(graph: Graph, region: Region) -> Region:
    """Without the casts from 16 bits to f32, which change no term of a TF32 product."""
    dot = graph.eqns[region.members[0]]
    is_tf32 = dot.params["precision"] in _DEFAULT_PRECISIONS and region.acc.aval.dtype == np.float32
    if not is_tf32 or len(region.operands) > 2 or region.is_ragged:
        return region
    sides = list(zip(region.operands, region.contraction, strict=False))
    for side, given in enumerate(sides):
        source = _before_cast(graph, *given)
        if given[0].aval.dtype == np.float32 and source[0].aval.dtype in FLOATS[:2]:
            sides[side] = source
    (a, a_labels), (b, b_labels) = sides
    if {a.aval.dtype, b.aval.dtype} == set(FLOATS[:2]):
        return region
    contraction = region.contraction._replace(a=a_labels, b=b_labels)
    return region._replace(operands=(a, b), contraction=contraction)


def is_bias_or_mark(graph: Graph, index: int | None, acc: Any) -> bool:
    if index is None or not graph.may_join(index, acc):
        return False
    eqn = graph.eqns[index]
    is_bias = eqn.primitive is lax.add_p and sum(is_whole(x, acc) for x in eqn.invars) == 1
    return is_bias or is_mark(eqn)


def prefix_of(graph: Graph, acc: Any) -> list[int]:
    """The marks and biases that all readers of a product read it through."""
    prefix: list[int] = []
    index = graph.only_reader(acc)
    while index is not None and is_bias_or_mark(graph, index, acc):
        prefix.append(index)
        index = graph.only_reader(graph.result(index))
    return prefix


def preactivation_of(graph: Graph, acc: Any) -> tuple[Any, list[int]]:
    """What to save of a product, and the equations that lead to it."""
    prefix = prefix_of(graph, acc)
    # Adding a bias again costs a backward pass nothing, and keeps the saved value the bare product.
    while prefix and not (
        is_mark(graph.eqns[prefix[-1]]) or graph.is_stored(graph.result(prefix[-1]))
    ):
        prefix.pop()
    return graph.result(prefix[-1]) if prefix else acc, prefix
