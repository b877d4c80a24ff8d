"""Specs of the standard kernels, one module a family; `families` imports them all."""
