"""Gradients and composites: the sparse family."""
