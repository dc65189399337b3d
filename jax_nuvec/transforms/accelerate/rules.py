"""What decides how the products of one jaxpr are replaced."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax_nuvec.jaxprs.rewriting import as_call, parameters_of
from jax_nuvec.ops.base.records import Record
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.transforms.accelerate.symmetry import Known
from jax_nuvec.transforms.sites import Site

Fp8 = str | Callable[[Record], str | None] | None
_USUAL_CALLS = {
    *("jit", "closed_call", "eval_jaxpr", "remat2", "shard_map", "scan", "while", "cond"),
    *("custom_linear_solve", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
}


class Rules(NamedTuple):
    """They key the rewritten jaxprs, so each field keeps its default unless it has an effect."""

    options: Options
    fp8: Fp8
    precision: str | None
    """As `jax.default_matmul_precision` takes it."""
    site: Site = Site()
    is_in_loop: bool = False
    differentiates: bool = False
    """Whether the function takes a derivative anywhere."""
    from_fp8: tuple[bool | None, ...] = ()
    """For each operand of the equation that holds the jaxpr, whether it is dequantised FP8."""
    remat3_policy: Callable[..., Any] | None = None
    """That of the checkpoint around the jaxpr, under `jax_remat3`."""
    known: Known = ()
    """The jaxpr's arguments in index notation, if a product's symmetry may depend on them."""
    may_merge: bool = True
    """False under a `custom_jvp`, whose rule must keep its primals apart from its tangents."""
    shares_copies: bool = False
    """Whether the program will be flattened, so that a backward pass can read FP8 copies."""
    is_in_unusual_call: bool = False
    """Whether it is inside one that the first release did not enter, such as a hijax primitive."""

    def inside(self, eqn: Any, from_fp8: tuple[bool | None, ...], known: Known) -> "Rules":
        """For the jaxprs that an equation holds."""
        rules = self._replace(from_fp8=from_fp8, known=known)
        if as_call(eqn)[0] == "custom_jvp_call":
            rules = rules._replace(may_merge=False)
        if "policy" in (params := parameters_of(eqn)):
            rules = rules._replace(remat3_policy=None if params is eqn.params else params["policy"])
        if self.fp8 is None:
            return rules
        site = self.site.of(eqn).inside(eqn)
        return rules._replace(
            site=site if callable(self.fp8) else Site(site.phase),
            is_in_loop=self.is_in_loop or eqn.primitive.name == "scan",
            is_in_unusual_call=self.is_in_unusual_call or eqn.primitive.name not in _USUAL_CALLS,
        )
