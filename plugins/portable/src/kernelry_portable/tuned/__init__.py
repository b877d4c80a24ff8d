"""Matrix products and convolutions as tiled group kernels, with tiles chosen for the device."""

import kernelry_portable.kernels  # noqa: F401 - The map twins are declared first, and tried last.
from kernelry_portable.tuned import convolution, matmul

__all__ = ["convolution", "matmul"]
