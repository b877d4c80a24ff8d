"""Gradients and composites: the creation family."""
