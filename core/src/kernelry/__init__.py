"""Kernel specs, registry, plugin loader, engine and array API of kernelry."""
