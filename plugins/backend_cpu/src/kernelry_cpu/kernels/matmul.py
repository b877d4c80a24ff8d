"""Matrix products in NumPy, which hands floating-point ones to BLAS."""

import math

import numpy as np

import kernelry as kr
from kernelry_cpu.kernels.epilogue import apply_epilogue
from kernelry_cpu.kernels.precision import Array, widen


@kr.kernel("BatchMatMul", "cpu")
def batch_matmul(call: kr.KernelCall, a: Array, b: Array) -> Array:
    a, b = widen(a), widen(b)
    if call.attrs["transpose_b"]:
        b = b.swapaxes(-1, -2)
    if call.attrs["transpose_a"]:
        a = a.swapaxes(-1, -2)
    elif b.ndim == 2 and a.ndim > 2:
        # One tall product is faster than one per matrix of the batch.
        a = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    product: Array = a @ b
    return product if product.ndim == call.output.ndim else product.reshape(call.output.shape)


@kr.kernel("_FusedMatMul", "cpu")
def fused_matmul(
    call: kr.KernelCall, a: Array, b: Array, bias: Array | None, slopes: Array | None
) -> Array:
    return apply_epilogue(call, batch_matmul(call, a, b), bias, slopes)


@kr.kernel("Einsum", "cpu")
def einsum(call: kr.KernelCall, tensors: list[Array]) -> Array:
    return np.asarray(np.einsum(call.attrs["equation"], *map(widen, tensors), optimize=True))
