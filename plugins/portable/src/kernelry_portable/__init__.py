"""The kernel language of kernelry, its portable kernels and the base of shader backends."""
