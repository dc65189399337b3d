"""What JAX asks of an operation: types, derivatives, batching and lowering."""
