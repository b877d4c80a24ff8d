"""NumPy kernels: the reduction family."""
