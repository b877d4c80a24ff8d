"""The OpenCL backend of kernelry."""
