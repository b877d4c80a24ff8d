"""Specs of the standard kernels: the random family."""
