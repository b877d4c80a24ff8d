"""Specs of the standard kernels: the search family."""
