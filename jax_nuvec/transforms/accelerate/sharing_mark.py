"""An identity on an operand that FP8 products of both a forward and a backward body read.

`residuals/` places it before the products are replaced. `flat/` then moves the quantisations that
read it to the forward body, and drops it.
"""

from typing import Any

from jax.extend.core import JaxprEqn, Primitive, Var, no_effects
from jax.interpreters import ad, batching, mlir


def mark(like: JaxprEqn, value: Var, result: Var, *, is_weight: bool, has_room: bool) -> JaxprEqn:
    """`has_room` says whether an FP8 copy may be saved even if the value stays in memory too."""
    params = {"is_weight": is_weight, "has_room": has_room}
    return like.replace([value], [result], shared_p, params, no_effects)


def _batch(_: Any, values: Any, axes: Any, **params: bool) -> Any:
    return shared_p.bind(*values, **params), axes[0]


shared_p = Primitive("nuvec_shared_operand")
shared_p.def_abstract_eval(lambda x, **_: x)
shared_p.def_impl(lambda x, **_: x)
mlir.register_lowering(shared_p, lambda _, x, **__: [x])
batching.fancy_primitive_batchers[shared_p] = _batch
ad.defjvp(shared_p, lambda tangent, *_, **__: tangent)
ad.primitive_transposes[shared_p] = lambda cotangent, *_, **__: [cotangent]
