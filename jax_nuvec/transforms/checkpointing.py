"""Lets `jax.checkpoint` policies recognise our products."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive, primitives

from jax_nuvec.ops.dot.primitive import product_p
from jax_nuvec.ops.fp8.fused.primitive import fused_scaled_p
from jax_nuvec.ops.fp8.scaled.primitive import dimension_numbers, scaled_product_p
from jax_nuvec.ops.ragged.compound import compound_p
from jax_nuvec.ops.ragged.primitive import ragged_product_p
from jax_nuvec.ops.ragged.reference import DIMENSION_NUMBERS, Form

Policy = Callable[..., Any]


@functools.cache
def _in_lax(form: Form) -> tuple[Primitive, dict[str, Any]]:
    """JAX does not export the primitive of `lax.ragged_dot`."""
    shapes = (1, 1), (1,) * (2 if form is Form.TN else 3), (1,)
    product = functools.partial(
        lax.ragged_dot_general, ragged_dot_dimension_numbers=DIMENSION_NUMBERS[form]
    )
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        eqn = jax.make_jaxpr(product)(*(np.ones(shape, np.int32) for shape in shapes)).eqns[-1]
    return eqn.primitive, eqn.params


def checkpoint_policy(policy: Callable[..., Any]) -> Callable[..., Any]:
    """A `jax.checkpoint` policy that treats our products as `policy` treats those of `lax`."""
    if not callable(policy):
        raise TypeError(
            f"policy must be one of jax.checkpoint_policies, or like them; got {policy!r}"
        )

    def adapted(primitive: Primitive, *operands: Any, **params: Any) -> Any:
        if primitive in (ragged_product_p, compound_p):
            namesake, lax_params = _in_lax(params["product"].form)
            return policy(namesake, *operands[:3], **lax_params)
        if primitive is fused_scaled_p:
            factors = operands[0], operands[2]
            if not params["product"].ragged:
                return adapted(scaled_product_p, *factors, **params)
            namesake, lax_params = _in_lax(Form.NT if params["product"].ragged == "m" else Form.TN)
            return policy(namesake, *factors, operands[-1], **lax_params)
        if primitive not in (product_p, scaled_product_p):
            return policy(primitive, *operands, **params)
        product = params["product"]
        if primitive is scaled_product_p:
            numbers, precision, sharding = dimension_numbers(*operands[:2]), None, None
        else:
            numbers = product.contraction.dimension_numbers
            precision, sharding = product.precision, product.out_sharding
        return policy(
            primitives.dot_general_p,
            *operands[:2],
            dimension_numbers=numbers,
            precision=precision,
            preferred_element_type=product.dtype,
            out_sharding=sharding,
        )

    return adapted


# Under `jax_remat3` a policy is never asked about a primitive of ours. So `accelerate` names each
# product that the policy would save, and the policy becomes one that saves that name.
_NAME = "nuvec_saved_product"
_SAVES_THE_NAME = jax.checkpoint_policies.save_only_these_names(_NAME)


def _is_for_dots(policy: Policy | None) -> bool:
    return isinstance(policy, type(jax.checkpoint_policies.dots_saveable))


def policy_for_accelerated(policy: Policy, remat3_policy: Policy | None) -> Policy:
    if policy is not remat3_policy:
        return checkpoint_policy(policy)
    return _SAVES_THE_NAME if _is_for_dots(policy) else policy


def needs_name(remat3_policy: Policy | None, dot: Any) -> bool:
    if remat3_policy is None or not _is_for_dots(remat3_policy):
        return False
    return remat3_policy(dot.primitive, *(x.aval for x in dot.invars), **dot.params)


def named_for_saving(product: jax.Array) -> jax.Array:
    return checkpoint_name(product, _NAME)
