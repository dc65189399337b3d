"""The derivative of a fused ragged product, from pre-activations that its kernel saves."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jax_nuvec.epilogue.evaluation import Epilogue, tangent_of, vary_like
from jax_nuvec.epilogue.formula import Argument, Operation
from jax_nuvec.epilogue.translation import FLOATS
from jax_nuvec.gemm.problem import Rest
from jax_nuvec.ops.dot.autodiff import epilogue_tangent, moving_pairs, reads
from jax_nuvec.ops.ragged.groups import expanded, shielded
from jax_nuvec.ops.ragged.primitive import multiply


def applies_to(product: Any) -> bool:
    """Other products are differentiated as their definitions are."""
    is_plain = len(product.outputs) == 1 and not (product.gathers or product.row_sums)
    is_plain &= product.pair_axis is None and not (product.has_names or product.is_optional)
    is_wide_enough = product.dtype in (jnp.float32, product.tangent_dtype)
    return is_plain and is_wide_enough and {product.dtype, product.tangent_dtype} <= set(FLOATS)


def biased(bias: int) -> Epilogue:
    add = Operation(lax.add_p, (0, 1), (), np.dtype(np.float32))
    return Epilogue((Argument(0), Argument(bias), add))


@functools.partial(jax.checkpoint, prevent_cse=False)
def _masked(tangent: jax.Array, mask: jax.Array) -> jax.Array:
    """In f32. The checkpoint keeps the mask's column, and not its broadcast."""
    return jnp.where(mask > 0, tangent.astype(jnp.float32), 0)


def jvp_at_preactivations(product: Any, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    ((a, weights, inputs), grouping), changes = product.apart(primals), product.apart(tangents)[0]
    count, length, sizes = len(weights), a.shape[0], grouping.sizes
    saving, bias = product.saving_preactivations(), product.epilogue.bias
    # Saved with the pre-activation, a group's bias need not be laid out along its rows.
    bias = bias if bias is not None and bias - count in product.per_group else None
    if bias is not None:
        saving = replace(saving, outputs=(product.epilogue, biased(bias), *saving.outputs[2:]))
    result, *saved = saving.bind(*primals)

    linear = replace(
        product.ragged(product.tangent_dtype), options=replace(product.options, tile=None)
    )
    terms: dict[int, list[jax.Array]] = {}
    for i, (b, db) in enumerate(zip(weights, changes.weights, strict=True)):
        for pair in moving_pairs(a, b, changes.a, db):
            terms.setdefault(i, []).append(multiply(linear, *pair, sizes).astype(product.dtype))
    places = [i for i in range(count, count + len(inputs)) if i != bias]
    by_rows = dict(enumerate(product.by_rows(inputs, sizes, length), count))
    for i, change in enumerate(changes.inputs, count):
        if isinstance(change, ad.Zero):
            continue
        if i - count in product.per_group:
            dtype = product.dtype if i == bias else None
            change = expanded(change, sizes, length, product.options, dtype)
        terms.setdefault(0 if i == bias else count + places.index(i), []).append(change)
    moving = {i: functools.reduce(ad.add_jaxvals, x) for i, x in sorted(terms.items())}
    is_masked, types = product.rest is Rest.ZERO, {i: jax.typeof(x) for i, x in by_rows.items()}
    arguments = [*saved, *(by_rows[i] for i in places)]
    if is_masked:
        # A float, since a kernel may read it.
        mask = jnp.where(grouping.in_groups(length), np.float32(1), np.float32(0))
        arguments += vary_like([mask], result)
    shared = product.epilogue.bias if bias is None else None
    if is_masked and shared in moving and 0 in moving:
        # Its gradient is a sum of the pre-activation's, which may be NaN past the groups.
        moving[0] += _masked(moving.pop(shared), arguments[-1]).astype(moving[0].dtype)

    def in_kernel(*arguments: jax.Array) -> jax.Array:
        given = [x.astype(jnp.float32) for x in arguments[:count]]
        given += arguments[count : count + len(places)]
        if bias is not None:
            given.insert(bias, ad.zeros_like_aval(types[bias]))
        value = product.epilogue.apply(*given).astype(product.dtype)
        return jnp.where(arguments[-1] > 0, value, jnp.zeros_like(value)) if is_masked else value

    def apply(*arguments: jax.Array) -> jax.Array:
        if not is_masked:
            return in_kernel(*arguments)
        *values, mask = arguments
        return in_kernel(*(shielded(x, mask > 0) for x in values), mask)

    traced = jax.make_jaxpr(lambda x, y: tangent_of(apply, y, x))(moving, arguments)
    if not any(reads(traced, i - len(arguments)) for i in range(count)):
        arguments[:count] = (ad.zeros_like_aval(jax.typeof(x)) for x in saved)
        kept = jax.checkpoint(apply, prevent_cse=False)
        return [result], [tangent_of(kept, arguments, moving)]
    own = replace(product, outputs=(product.epilogue._replace(bias=shared),))
    return [result], [epilogue_tangent(own, apply, arguments, moving, in_kernel)]
