"""Specs of the standard kernels: the ragged family."""
