"""Whole models as their users write them, timed with and without `accelerate`."""
