"""`QuantizedWeight`, and how the products take one."""
