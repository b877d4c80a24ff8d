"""The entry point of kernelry-portable."""

KERNELRY_API = 1
