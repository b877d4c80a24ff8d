"""NumPy kernels: the normalization family."""
