"""NumPy kernels: the shape family."""
