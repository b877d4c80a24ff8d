"""Portable kernels: the pooling family."""
