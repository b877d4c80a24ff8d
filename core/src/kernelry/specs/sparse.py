"""Specs of the standard kernels: the sparse family."""
