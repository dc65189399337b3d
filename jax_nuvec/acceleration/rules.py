"""What decides how the products of one jaxpr are replaced."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax_nuvec.primitives.parameters import Options
from jax_nuvec.primitives.records import Record

Fp8 = str | Callable[[Record], str | None] | None


class Rules(NamedTuple):
    options: Options
    fp8: Fp8
    is_backward: bool = False
    """Whether JAX made the equations by transposing others."""
    is_in_loop: bool = False

    def at(self, eqn: Any) -> "Rules":
        """For one equation, and for the jaxprs inside it."""
        names = str(eqn.source_info.name_stack)
        is_backward = self.is_backward or "transpose(" in names
        # Without FP8 it makes no difference, and a jaxpr need not be rewritten twice.
        matters = self.fp8 is not None and "rematted_computation" not in names
        is_in_loop = self.fp8 is not None and (self.is_in_loop or eqn.primitive.name == "scan")
        return self._replace(is_backward=is_backward and matters, is_in_loop=is_in_loop)
