"""NumPy kernels: the image family."""
