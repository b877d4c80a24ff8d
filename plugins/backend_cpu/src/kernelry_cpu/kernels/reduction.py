"""Reductions in NumPy."""

import math

import numpy as np

import kernelry as kr
from kernelry_cpu.kernels.precision import Array, running_dtype, working_dtype

_UFUNCS: dict[str, np.ufunc] = {
    "All": np.logical_and,
    "Any": np.logical_or,
    "Max": np.maximum,
    "Min": np.minimum,
    "Prod": np.multiply,
}


def _declare(name: str, ufunc: np.ufunc) -> None:
    attribute = "reduction_indices" if name == "Max" else "axis"

    @kr.kernel(name, "cpu")
    def reduce(call: kr.KernelCall, x: Array) -> Array:
        return np.asarray(ufunc.reduce(x, call.attrs[attribute], working_dtype(x.dtype)))


for _name, _ufunc in _UFUNCS.items():
    _declare(_name, _ufunc)


@kr.kernel("Sum", "cpu")
def total(call: kr.KernelCall, x: Array) -> Array:
    axes = call.attrs["axis"]
    if "dtype" not in call.cache:
        # NumPy sums the trailing axes pairwise, and the others one element after another.
        last_kept = max((a for a in range(x.ndim) if a not in axes and x.shape[a] > 1), default=-1)
        terms = math.prod(x.shape[axis] for axis in axes if axis < last_kept)
        call.cache["dtype"] = running_dtype(x.dtype, terms)
    return np.asarray(np.add.reduce(x, axes, call.cache["dtype"]))


@kr.kernel("Mean", "cpu")
def mean(call: kr.KernelCall, x: Array) -> Array:
    return np.asarray(total(call, x) / math.prod(x.shape[axis] for axis in call.attrs["axis"]))


@kr.kernel("ArgMax", "cpu")
def arg_max(call: kr.KernelCall, x: Array) -> Array:
    return np.asarray(x.argmax(call.attrs["axis"]))


@kr.kernel("ArgMin", "cpu")
def arg_min(call: kr.KernelCall, x: Array) -> Array:
    return np.asarray(x.argmin(call.attrs["axis"]))
