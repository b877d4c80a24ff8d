"""NumPy kernels: the pooling family."""
