"""Gradients and composites: the matmul family."""
