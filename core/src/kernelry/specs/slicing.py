"""Specs of the standard kernels: the slicing family."""
