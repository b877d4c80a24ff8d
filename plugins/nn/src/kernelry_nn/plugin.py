"""The entry point of kernelry-nn."""

KERNELRY_API = 1
