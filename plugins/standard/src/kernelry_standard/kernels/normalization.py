"""Gradients and composites: the normalization family."""
