"""NumPy kernels: the indexing family."""
