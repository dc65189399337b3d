"""Decides which products `accelerate(fp8=...)` runs in FP8, and says why the others are not."""

from collections.abc import Callable
from typing import Any

from jax import lax
from jax.extend.core import Jaxpr

from jax_nuvec.gemm.backends.cublaslt import ALIGNMENT
from jax_nuvec.jaxprs.rewriting import jaxprs_in
from jax_nuvec.ops.base.contraction import Contraction
from jax_nuvec.ops.base.records import Record
from jax_nuvec.ops.dot import lowering
from jax_nuvec.ops.dot.primitive import product_p
from jax_nuvec.ops.fp8.recipes import Recipe, recipe_named
from jax_nuvec.ops.ragged import compound
from jax_nuvec.ops.ragged import lowering as ragged_lowering
from jax_nuvec.ops.ragged.primitive import ragged_product_p
from jax_nuvec.ops.ragged.reference import Form
from jax_nuvec.runtime.device import TARGETS, attached_device
from jax_nuvec.transforms import lax_products
from jax_nuvec.transforms.accelerate.rules import Rules
from jax_nuvec.transforms.sites import Site

# Below this, quantising costs about as much as the product saves.
_SMALLEST_SIZE = 1024
_OUR_PRODUCTS: dict[Any, Callable[..., Record]] = {
    product_p: lowering.plain_record,
    ragged_product_p: ragged_lowering.plain_record,
    compound.compound_p: compound.plain_record,
}


def is_our_product(eqn: Any) -> bool:
    return eqn.primitive in _OUR_PRODUCTS


def differentiates(jaxpr: Jaxpr) -> bool:
    seen, waiting = {jaxpr}, [jaxpr]
    while waiting:
        for eqn in waiting.pop().eqns:
            if Site().of(eqn).phase:
                return True
            waiting += (unseen := set(jaxprs_in(eqn.params)) - seen)
            seen |= unseen
    return False


def _record_of(eqn: Any) -> Record:
    if not is_our_product(eqn):
        return lax_products.record_of(eqn, None)
    return _OUR_PRODUCTS[eqn.primitive]([x.aval for x in eqn.invars], eqn.params["product"])


def _contiguous_sizes(dot: Any, record: Record) -> list[Any]:
    """Those of M, N and K that hold a last axis. The rows of a batch seldom do."""
    if lax_products.is_ragged(dot):
        return [record.n, record.m if lax_products.ragged_form(dot) is Form.TN else record.k]
    ranks = [x.aval.ndim for x in dot.invars]
    labels = Contraction.from_dimension_numbers(ranks[0], ranks[1], dot.params["dimension_numbers"])
    lasts = {side[-1] for side in labels if side}
    sides = (labels.a_only, record.m), (labels.b_only, record.n), (labels.summed, record.k)
    return [size for side, size in sides if not lasts.isdisjoint(side)]


def _why_not_by_default(rules: Rules, dot: Any, record: Record) -> str | None:
    """A named recipe treats M, N and K alike, so a layer's gradients go where the layer does."""
    sizes = record.m, record.n, record.k
    if rules.differentiates and record.phase is None:
        return "it is no part of the function's derivative"
    if record.batch != 1:
        return "it has batch axes"
    if not all(isinstance(x, int) and x >= _SMALLEST_SIZE for x in sizes):
        return f"M, N or K is under {_SMALLEST_SIZE}"
    if any(x % ALIGNMENT for x in _contiguous_sizes(dot, record)):
        return f"M, N or K is no multiple of {ALIGNMENT}, and holds an array's last axis"
    if lax_products.is_ragged(dot):
        rows, groups = dot.invars[0].aval.shape[0], dot.invars[2].aval.size
        if rows < _SMALLEST_SIZE * groups:
            return f"its groups have under {_SMALLEST_SIZE} rows on average"
    return None


def _states_precision(rules: Rules, eqn: Any) -> bool:
    """TF32 by `accelerate`'s own argument is meant for the products that FP8 leaves."""
    default = lax.Precision.DEFAULT
    unstated = [None, (default, default), lax.DotAlgorithmPreset.DEFAULT]
    if rules.precision == "high":
        unstated.append((lax.Precision.HIGH, lax.Precision.HIGH))
    return eqn.params["precision"] not in unstated


def _is_on_a_mesh(eqn: Any) -> bool:
    """Outside a shard_map over all its axes. There the operands would be widened to f32."""
    meshes = (x.aval.sharding.mesh for x in (*eqn.invars, *eqn.outvars))
    return any(x.size > 1 and not x.are_all_axes_manual for x in meshes)


def _why_not_possible(rules: Rules, eqn: Any) -> str | None:
    if eqn.primitive in (ragged_product_p, compound.compound_p):
        return "it is a ragged product of jax_nuvec's own, which linear(fp8=...) would replace"
    if is_our_product(eqn) and eqn.params["product"].is_optional:
        return "an inner accelerate has taken it"
    if is_our_product(eqn):
        return "it is a call of jax_nuvec's own, which fp8.matmul would replace"
    if lax_products.is_complex(eqn):
        return "complex products have no FP8 form"
    if lax_products.is_ragged(eqn) and _is_on_a_mesh(eqn):
        return "a ragged FP8 product runs on a mesh only inside shard_map"
    if _states_precision(rules, eqn):
        return "it states its precision"
    return lax_products.why_left(eqn)


def _why_no_hardware(rules: Rules, dot: Any, name: str) -> str | None:
    """On such a GPU the recipe would have FP8's error, and cost more than the product as it is."""
    target = rules.options.target
    if (device := TARGETS[target] if target else attached_device()) is None:
        return None
    has = device.capabilities
    if lax_products.is_ragged(dot) and not has.has_wgmma:
        return f"no FP8 kernel has ragged groups on the {device.name}"
    if has.has_fp8_row_and_block_scales if name == "block" else has.has_fp8:
        return None
    return f"no FP8 kernel has the {name!r} recipe on the {device.name}"


def needs_twin(rules: Rules, dot: Any) -> bool:
    """The first release ran these without FP8, so programs may take their higher derivatives."""
    record = lax_products.record_of(dot, None)
    sizes: tuple[Any, ...] = record.m, record.n, record.k
    is_odd = isinstance(rules.fp8, str) and any(x % ALIGNMENT for x in sizes)
    return is_odd or lax_products.is_ragged(dot) or rules.is_in_unusual_call


def choose_recipe(rules: Rules, eqn: Any) -> tuple[Recipe | None, list[str]]:
    """For a product of lax's or of ours. Also gives the notes for one that is refused FP8."""
    if rules.fp8 is None:
        return None, []
    record = rules.site.of(eqn).placed(_record_of(eqn))
    if callable(rules.fp8):
        argument, name = "what fp8 returns", rules.fp8(record)
    else:
        argument, name = "fp8", rules.fp8
    if name is None:
        return None, []
    recipe = recipe_named("accelerate", argument, name, rules.options)
    reason = _why_not_possible(rules, eqn)
    if not (reason or callable(rules.fp8)):
        reason = _why_not_by_default(rules, eqn, record)
    if reason := reason or _why_no_hardware(rules, eqn, name):
        return None, [f"not FP8, since {reason}"]
    return recipe, []
