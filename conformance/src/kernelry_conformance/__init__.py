"""The conformance kit for kernelry backends and kernels."""
