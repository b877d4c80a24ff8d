"""Specs of the standard kernels: the matmul family."""
