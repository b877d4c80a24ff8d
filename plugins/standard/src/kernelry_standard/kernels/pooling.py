"""Gradients and composites: the pooling family."""
