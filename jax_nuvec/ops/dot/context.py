"""What the program around a product means for its buffers."""

from collections.abc import Sequence

from jax_nuvec.gemm.gain import Context
from jax_nuvec.jaxprs.views import View, shape_of
from jax_nuvec.ops.dot.folding import Folding
from jax_nuvec.ops.dot.reference import Product
from jax_nuvec.runtime import stacking, surroundings


def context_of(product: Product, folding: Folding) -> Context:
    """Of a product that may return to XLA. Another's decision does not depend on it."""
    if not (product.may_return_to_xla and (levels := surroundings.levels())):
        return Context()
    eqn = levels[0].eqn
    a, weights, _ = product.named(eqn.invars)
    # XLA's element-wise pass would read an input in place, and so write the results that it makes.
    factors = [(folding.a, a), *((folding.b, x) for x in weights)]
    stacked = [x for x, atom in factors if stacking.is_read_from_stack(atom, levels)]
    for var, output in zip(eqn.outvars[::-1], product.outputs[::-1], strict=False):
        if not output.primitives and stacking.is_written_to_stack(var, levels):
            stacked.append(folding.result)
    copied = [x.matrix for x in stacked if x.copy is None]
    return Context(copied, has_fixed_layouts=surroundings.stands_alone(levels))


def overwritten_input(
    product: Product, folding: Folding, inputs: Sequence[View], result_shape: Sequence[int]
) -> int | None:
    """The place of one that is accumulated into. XLA would otherwise copy the result there."""
    if not (inputs and (levels := surroundings.levels())):
        return None
    # XLA would wrap the call in a fusion with those slices, which need not keep an alias.
    if any(stacking.is_read_from_stack(x, levels) for x in levels[0].eqn.invars):
        return None
    atoms = product.named(levels[0].eqn.invars).inputs
    for place, (x, view, atom) in enumerate(zip(folding.inputs, inputs, atoms, strict=True)):
        is_alike = x == (folding.result.matrix, None) and shape_of(view.source) == (*result_shape,)
        if is_alike and surroundings.may_overwrite(atom, levels):
            return place
    return None
