"""The NumPy backend of kernelry."""

from kernelry_cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
