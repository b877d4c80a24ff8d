"""NumPy kernels: the elementwise family."""
