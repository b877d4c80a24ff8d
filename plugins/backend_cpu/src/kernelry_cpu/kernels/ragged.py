"""NumPy kernels: the ragged family."""
