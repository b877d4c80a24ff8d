"""The entry point of kernelry-cpu."""

KERNELRY_API = 1
