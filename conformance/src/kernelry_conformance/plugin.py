"""The entry point of kernelry-conformance."""

KERNELRY_API = 1
