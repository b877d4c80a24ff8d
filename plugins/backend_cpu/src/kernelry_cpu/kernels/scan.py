"""NumPy kernels: the scan family."""
