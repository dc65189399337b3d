"""What JAX asks of a product: abstract evaluation, derivatives, batching and lowering."""

from jax_nuvec.primitives import derivatives  # noqa: F401  Registers its rules.
