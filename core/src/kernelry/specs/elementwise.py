"""Specs of the standard kernels: the elementwise family."""
