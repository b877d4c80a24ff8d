"""Gradients and composites: the spectral family."""
