"""Specs of the standard kernels: the detection family."""
