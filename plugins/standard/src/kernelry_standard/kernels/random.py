"""Gradients and composites: the random family."""
