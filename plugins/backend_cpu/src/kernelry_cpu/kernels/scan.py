"""Running sums and products in NumPy."""

import numpy as np

import kernelry as kr
from kernelry_cpu.kernels.precision import Array, running_dtype


def _scan(call: kr.KernelCall, x: Array, ufunc: np.ufunc) -> Array:
    axis, direction = call.attrs["axis"], -1 if call.attrs["reverse"] else 1
    result = np.empty(x.shape, running_dtype(x.dtype, x.shape[axis]))
    source, target = x.swapaxes(axis, 0)[::direction], result.swapaxes(axis, 0)[::direction]
    if call.attrs["exclusive"]:
        target[:1] = ufunc.identity
        source, target = source[:-1], target[1:]
    ufunc.accumulate(source, dtype=result.dtype, out=target)
    return result


@kr.kernel("Cumsum", "cpu")
def cumsum(call: kr.KernelCall, x: Array) -> Array:
    return _scan(call, x, np.add)


@kr.kernel("Cumprod", "cpu")
def cumprod(call: kr.KernelCall, x: Array) -> Array:
    return _scan(call, x, np.multiply)
