"""Portable kernels: the normalization family."""
