"""Gradients and composites: the scan family."""
