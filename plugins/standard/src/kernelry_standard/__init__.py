"""Gradients and composites of kernelry's standard kernels."""

from kernelry_standard.broadcasting import unbroadcast

__all__ = ["unbroadcast"]
