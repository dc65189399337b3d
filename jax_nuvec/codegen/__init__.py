"""From a plan to CUDA source and the arguments that launch it."""
