"""NumPy kernels: the convolution family."""
