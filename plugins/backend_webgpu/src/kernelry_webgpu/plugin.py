"""The entry point of kernelry-webgpu."""

KERNELRY_API = 1
