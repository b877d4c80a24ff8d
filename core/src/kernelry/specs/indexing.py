"""Specs of the standard kernels: the indexing family."""
