"""Portable kernels: the search family."""
