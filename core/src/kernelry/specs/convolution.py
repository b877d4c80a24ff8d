"""Specs of the standard kernels: the convolution family."""
