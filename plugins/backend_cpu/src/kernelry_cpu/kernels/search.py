"""NumPy kernels: the search family."""
