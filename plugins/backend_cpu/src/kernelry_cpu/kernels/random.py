"""NumPy kernels: the random family."""
