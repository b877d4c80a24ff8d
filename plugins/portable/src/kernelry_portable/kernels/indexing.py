"""Portable kernels: the indexing family."""
