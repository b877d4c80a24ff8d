"""NumPy kernels: the sparse family."""
