"""The entry point of kernelry-standard."""

KERNELRY_API = 1
