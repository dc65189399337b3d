"""Sums of rows that are picked by their indices."""
