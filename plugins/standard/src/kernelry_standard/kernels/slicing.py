"""Gradients and composites: the slicing family."""
