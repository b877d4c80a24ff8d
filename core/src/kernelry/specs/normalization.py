"""Specs of the standard kernels: the normalization family."""
