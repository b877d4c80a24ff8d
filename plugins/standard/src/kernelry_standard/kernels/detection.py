"""Gradients and composites: the detection family."""
