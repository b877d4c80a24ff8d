"""Matrix products and convolutions as tiled group kernels, with tiles chosen for the device.

Every program loads the two files that declare them, which import the others as they plan a call.
"""

import kernelry_portable.kernels  # noqa: F401 - The map twins are declared first, and tried last.
from kernelry_portable.tuned import convolution, matmul  # noqa: F401
from kernelry_portable.tuned.convolution import convolve

__all__ = ["convolve"]
