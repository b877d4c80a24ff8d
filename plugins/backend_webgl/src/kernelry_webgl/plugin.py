"""The entry point of kernelry-webgl."""

KERNELRY_API = 1
