"""Gradients and composites: the search family."""
