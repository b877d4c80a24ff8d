"""Specs of the standard kernels: the spectral family."""
