"""Portable kernels: the reduction family."""
