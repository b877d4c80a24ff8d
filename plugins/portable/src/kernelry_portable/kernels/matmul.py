"""Portable kernels: the matmul family."""
