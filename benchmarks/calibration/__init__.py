"""Measures many plans, and fits the constants of the cost model to their times."""
