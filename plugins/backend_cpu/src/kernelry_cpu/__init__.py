"""The NumPy backend of kernelry."""
