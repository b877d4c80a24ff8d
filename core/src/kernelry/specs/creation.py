"""Specs of the standard kernels: the creation family."""
