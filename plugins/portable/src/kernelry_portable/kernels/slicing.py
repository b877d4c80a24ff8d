"""Portable kernels: the slicing family."""
