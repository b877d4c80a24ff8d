"""Portable kernels: the scan family."""
