"""Gradients and composites: the elementwise family."""
