"""The WebGPU backend of kernelry."""
