"""The entry point of kernelry-opencl."""

KERNELRY_API = 1
