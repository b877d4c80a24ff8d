"""Specs of the standard kernels: the shape family."""
