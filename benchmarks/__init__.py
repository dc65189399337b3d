"""Times jax_nuvec beside XLA and cuBLAS. Run `python -m benchmarks --help` in a checkout."""
