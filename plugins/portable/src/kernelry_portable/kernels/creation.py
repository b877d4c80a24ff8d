"""Portable kernels: the creation family."""
