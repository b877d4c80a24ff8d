"""NumPy kernels: the creation family."""
