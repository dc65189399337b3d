"""`accelerate`: a user's function, with its products replaced by ours."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jax_nuvec.jaxprs.dataflow import labels_of
from jax_nuvec.jaxprs.rewriting import Rewriter
from jax_nuvec.jaxprs.wrapping import require_function
from jax_nuvec.ops.base.precision import setting_for
from jax_nuvec.ops.base.settings import current_options
from jax_nuvec.ops.fp8.recipes import recipe_named
from jax_nuvec.transforms.accelerate.flat.call import call_flat, may_flatten
from jax_nuvec.transforms.accelerate.fp8_choice import differentiates
from jax_nuvec.transforms.accelerate.own_fp8 import dequantized_in
from jax_nuvec.transforms.accelerate.replacing import (
    named_for_policy,
    replace_products,
    with_steps_in_sight,
)
from jax_nuvec.transforms.accelerate.residuals import with_fewer_residuals
from jax_nuvec.transforms.accelerate.rules import Fp8, Rules
from jax_nuvec.transforms.accelerate.state import call_with_state
from jax_nuvec.transforms.accelerate.symmetry import symmetries_in
from jax_nuvec.transforms.checkpointing import policy_for_accelerated
from jax_nuvec.transforms.lax_linalg import with_our_linalg
from jax_nuvec.transforms.sites import Site, with_hoisted_names

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Accelerator(Rewriter):
    rules: Rules

    def equations(self, jaxpr: Jaxpr) -> Iterator[tuple[JaxprEqn, Rewriter]]:
        jaxpr = with_our_linalg(jaxpr, self.rules.options)
        jaxpr = with_steps_in_sight(with_fewer_residuals(jaxpr, self.rules))
        from_fp8 = dequantized_in(jaxpr, self.rules.from_fp8)
        jaxpr = with_hoisted_names(jaxpr) if self.rules.fp8 else jaxpr
        jaxpr = named_for_policy(self.rules, jaxpr) if self.rules.remat3_policy else jaxpr
        found = symmetries_in(jaxpr, self.rules.known)
        for eqn in replace_products(self.rules, jaxpr, from_fp8, found.products):
            known = found.inside.get(tuple(eqn.outvars), ())
            yield eqn, Accelerator(self.rules.inside(eqn, labels_of(eqn.invars, from_fp8), known))

    def rewrite(self, jaxpr: Any) -> Any:
        # What is known of the equation's other jaxprs must not key this one.
        arguments = set(getattr(jaxpr, "jaxpr", jaxpr).invars)
        own = tuple((var, term) for var, term in self.rules.known if var in arguments)
        return Rewriter.rewrite(Accelerator(self.rules._replace(known=own)), jaxpr)

    def trace(self, fn: Callable[..., Any], *arrays: Any) -> ClosedJaxpr:
        closed, rules = jax.make_jaxpr(fn)(*arrays), self.rules
        if isinstance(rules.fp8, str) and not rules.differentiates:
            rules = rules._replace(differentiates=differentiates(closed.jaxpr))
        if rules.fp8 is not None:
            rules = rules._replace(shares_copies=may_flatten(closed.jaxpr))
        return Accelerator(rules).rewrite(closed)

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        precision = self.rules.precision
        return jax.default_matmul_precision(precision) if precision else contextlib.nullcontext()

    def policy(self, policy: Callable[..., Any]) -> Callable[..., Any]:
        return policy_for_accelerated(policy, self.rules.remat3_policy)


@dataclass(frozen=True)
class _Caller:
    """Compares by value, since it is part of an accelerated module's tree structure."""

    fp8: Fp8
    precision: str | None

    def __call__(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        site = Site.of_caller() if callable(self.fp8) else Site()
        rules = Rules(current_options(), self.fp8, self.precision, site)
        evaluate = jax.core.eval_jaxpr if self.fp8 is None else call_flat
        trace = functools.partial(Accelerator(rules).call, evaluate=evaluate)
        return call_with_state(trace, fn, args, kwargs)


def accelerate(
    fn: Callable[Arguments, Result], *, fp8: Fp8 = None, precision: lax.PrecisionLike = None
) -> Callable[Arguments, Result]:
    """`fn`, with our kernels for the products that they are expected to run faster than XLA.

    Each product keeps the precision that it has in XLA, and takes in the transposes around it and
    the element-wise work after it. JAX arrays among the arguments are traced on every call, so put
    `jax.jit` outside. Cholesky factorisations and triangular solves are taken in the same way.
    `explain` lists the work taken and the work left.

    `fp8` is a recipe of `fp8.matmul`, for products without batch axes whose M, N and K are
    multiples of 16 and at least 1024; if `fn` differentiates, only for those of the derivative. Or
    it is a function from a product's record to a recipe or None. A product that states its
    precision never runs in FP8.

    `precision` is the default for `fn`'s products, as under `jax.default_matmul_precision`.
    """
    require_function(fn, "accelerate(fn)(*args)")
    if fp8 is not None and not callable(fp8):
        recipe_named("accelerate", "fp8", fp8, current_options())
    call = _Caller(fp8, None if precision is None else setting_for(precision))

    if not jax.tree_util.all_leaves([fn]):
        # A module stays a pytree, so that its parameters can still be trained.
        return jax.tree_util.Partial(call, fn)
    return functools.wraps(fn, updated=())(lambda *args, **kwargs: call(fn, *args, **kwargs))
