"""Portable kernels: the image family."""
