"""Portable kernels: the random family."""
