"""Portable kernels: the shape family."""
