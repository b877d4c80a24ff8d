"""Gradients and composites: the indexing family."""
