"""Why FP8 products have no forward mode, as an error."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def reverse_only(x: jax.Array) -> jax.Array:
    """An identity that says why there is no forward mode, before `custom_vjp` refuses.

    Reverse mode transposes its tangent away, and forward mode would run it.
    """
    return _identity_p.bind(x, is_tangent=False)


def _checked(x: Any, *, is_tangent: bool) -> Any:
    if is_tangent:
        raise TypeError(
            "fp8.matmul, fp8.dot_general and functions given fp8=... have no forward mode (jvp,"
            " jacfwd, linearize): their derivative is a rule that quantises the cotangent, so"
            " it is not linear. Use grad, vjp or jacrev, or multiply without FP8, with"
            " jax_nuvec.matmul."
        )
    return x


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], *, is_tangent: bool) -> Any:
    if axes[0] is not None:
        _checked(*operands, is_tangent=is_tangent)
    return _identity_p.bind(*operands, is_tangent=is_tangent), axes[0]


# Not a custom_jvp, whose rule `grad` of `vmap` would batch just as `jacfwd` does.
_identity_p = Primitive("nuvec_reverse_only")
_identity_p.def_abstract_eval(lambda x, **_: x)
_identity_p.def_impl(_checked)
mlir.register_lowering(_identity_p, lambda _, x, **params: [_checked(x, **params)])
batching.fancy_primitive_batchers[_identity_p] = _batch
ad.defjvp(_identity_p, lambda tangent, *_, **__: _identity_p.bind(tangent, is_tangent=True))
ad.primitive_transposes[_identity_p] = lambda cotangent, *_, **__: [cotangent]
