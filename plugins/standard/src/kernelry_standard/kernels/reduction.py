"""Gradients and composites: the reduction family."""
