"""Pure functions from a problem and a device to a plan."""
