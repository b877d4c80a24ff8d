"""Specs of the standard kernels: the reduction family."""
