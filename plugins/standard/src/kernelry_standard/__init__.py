"""Gradients and composites of kernelry's standard kernels, and formulas that backends share."""

from kernelry_standard import warping
from kernelry_standard.broadcasting import unbroadcast
from kernelry_standard.constants import SELU_ALPHA, SELU_SCALE

__all__ = ["SELU_ALPHA", "SELU_SCALE", "unbroadcast", "warping"]
