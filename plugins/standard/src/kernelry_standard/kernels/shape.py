"""Gradients and composites: the shape family."""
