"""What JAX asks of a product: abstract evaluation, derivatives, batching and lowering."""

from jax_nuvec.primitives import derivatives, unreduced  # noqa: F401  They register rules.
