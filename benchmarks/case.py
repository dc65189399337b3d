"""What a row of a suite computes, and who takes part."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp

from benchmarks.streams import STREAMS

# "f32" is true f32. The last two are f32 too, multiplied with the precision they name.
DTYPES = {
    "f16": jnp.float16,
    "bf16": jnp.bfloat16,
    "f32": jnp.float32,
    "tf32": jnp.float32,
    "3xtf32": jnp.float32,
}
LAYOUTS = "nn", "nt", "tn", "tt"
# A case with a bias and no fusion is ALPHA * a @ b + BETA * bias.
ALPHA, BETA = 0.5, 2.0


@dataclass(frozen=True)
class Variant:
    """A way to run jax_nuvec."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    dtype: str | None = None
    """In place of the case's, to ask for another precision."""
    is_tuned: bool = False
    recipe: str = "tensor"
    """For an FP8 step."""


OURS = Variant("ours")
TUNED = Variant("ours-tuned", is_tuned=True)


@dataclass(frozen=True)
class Case:
    dtype: str
    m: int
    n: int
    k: int
    layout: str = "nn"
    """Of a and b: "t" for an operand that is stored transposed."""
    batch: int = 1
    has_bias: bool = False
    fusion: str | None = None
    """A key of FUSIONS, for layout nn and no batch: "gelu", after the bias, or "swiglu"."""
    stream: str | None = None
    """A key of STREAMS, in place of a product: M results, each from K values of each operand."""
    scaling: str | None = None
    """For dtype "fp8", with a bf16 result: scales by "tensor", "row" or "block"."""
    is_step: bool = False
    """With groups, or for "fp8" in place of a scaling: a layer's three products, all in bf16."""
    groups: int = 0
    """If not 0, the rows are cut into this many uneven groups, each with its own weight."""
    data: str = "normal"
    """A key of DISTRIBUTIONS or, with no batch and no bias, of WIDE_RANGE."""
    is_timed: bool = True
    variants: tuple[Variant, ...] = (OURS,)
    peers: tuple[str, ...] = ("xla", "cublas")

    @property
    def stream_shape(self) -> tuple[int, ...]:
        return (self.m, self.k) if self.stream and STREAMS[self.stream].is_sum else (self.m,)

    @property
    def name(self) -> str:
        if self.stream:
            return f"{self.stream} {self.dtype} {'x'.join(map(str, self.stream_shape))}"
        if self.groups:
            return f"{self.groups} groups {self.m}x{self.n}x{self.k}" + " step" * self.is_step
        if self.dtype == "fp8":
            return f"fp8 {self.scaling or 'step'} {self.m}x{self.n}x{self.k}"
        words = [self.dtype, f"{self.m}x{self.n}x{self.k}", self.layout]
        if self.batch > 1:
            words.insert(1, f"{self.batch} ×")
        if self.has_bias:
            words.append("+bias")
        if self.fusion:
            words.append(self.fusion)
        if self.data != "normal":
            words.append(self.data)
        return " ".join(words)

    @property
    def weights(self) -> int:
        """How many K × N matrices multiply the same a."""
        return 2 if self.fusion == "swiglu" else 1

    @property
    def flops(self) -> int:
        if self.stream:
            return self.m * self.k
        products = 3 if self.is_step else self.weights
        return 2 * products * self.batch * self.m * self.n * self.k

    @property
    def bytes_moved(self) -> int:
        if self.dtype == "fp8":
            operands, result = (self.m + self.n) * self.k, self.m * self.n
            return 4 * (operands + result) if self.is_step else operands + 2 * result
        if self.groups:
            elements = self.m * (self.n + self.k) + self.groups * self.k * self.n
            elements *= 3 if self.is_step else 1
        elif self.stream:
            elements = self.m * (STREAMS[self.stream].operands * self.k + 1)
        else:
            elements = self.m * self.k + (self.weights * self.k + self.m + self.has_bias) * self.n
        return self.batch * elements * jnp.dtype(DTYPES[self.dtype]).itemsize

    def shrunk(self, factor: int) -> "Case":
        sizes = self.batch, self.m, self.n, self.k
        batch, m, n, k = (math.ceil(size / factor) for size in sizes)
        groups = math.ceil(self.groups / math.isqrt(factor))
        return replace(self, groups=groups, batch=batch, m=m, n=n, k=k)
