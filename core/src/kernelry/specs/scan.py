"""Specs of the standard kernels: the scan family."""
