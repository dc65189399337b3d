"""Cholesky factorisations and triangular solves."""
