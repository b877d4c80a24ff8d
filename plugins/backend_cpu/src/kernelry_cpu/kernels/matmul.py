"""NumPy kernels: the matmul family."""
