"""Gradients and composites: the ragged family."""
