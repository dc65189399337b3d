"""A layer of experts, from the choices of its router to its result."""
