"""FP8 products with an epilogue, a gate or groups."""
