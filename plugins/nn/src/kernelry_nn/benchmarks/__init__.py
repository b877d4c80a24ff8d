"""The training and generation rows of `kernelry bench`."""
