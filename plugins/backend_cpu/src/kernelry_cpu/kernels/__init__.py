"""NumPy kernels, one module a family. Importing a module declares its contents."""

from kernelry_cpu.kernels import (  # noqa: F401
    convolution,
    creation,
    detection,
    elementwise,
    image,
    indexing,
    matmul,
    normalization,
    pooling,
    ragged,
    random,
    reduction,
    scan,
    search,
    shape,
    slicing,
    sparse,
    spectral,
)
