"""Specs of the standard kernels: the pooling family."""
