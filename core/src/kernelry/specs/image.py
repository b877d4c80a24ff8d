"""Specs of the standard kernels: the image family."""
