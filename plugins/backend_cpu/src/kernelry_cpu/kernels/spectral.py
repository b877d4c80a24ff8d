"""NumPy kernels: the spectral family."""
