"""Gradients and composites of kernelry's standard kernels."""
