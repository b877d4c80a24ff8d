"""NumPy kernels: the detection family."""
