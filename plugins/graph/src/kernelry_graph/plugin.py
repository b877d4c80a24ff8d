"""The entry point of kernelry-graph."""

KERNELRY_API = 1
