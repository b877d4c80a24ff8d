"""NumPy kernels: the slicing family."""
