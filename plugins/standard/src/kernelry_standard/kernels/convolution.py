"""Gradients and composites: the convolution family."""
