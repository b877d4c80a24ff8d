"""Gradients and composites: the image family."""
