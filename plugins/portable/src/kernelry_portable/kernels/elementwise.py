"""Portable kernels: the elementwise family."""
