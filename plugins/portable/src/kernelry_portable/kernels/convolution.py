"""Portable kernels: the convolution family."""
