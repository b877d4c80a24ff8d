"""Reductions in NumPy."""

import math

import numpy as np

import kernelry as kr
from kernelry_cpu.kernels.precision import Array, running_dtype, working_dtype

_FEWEST_ROWS = 128
_LONGEST_ROW = 1024
_ROWS_AT_ONCE = 32  # BLAS adds them in float32, so a long run would lose accuracy.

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


def _suits_blas(x: Array, axes: tuple[int, ...]) -> bool:
    """Whether a sum adds many short rows of floats, over which NumPy's own loop is slow."""
    if x.dtype != np.float32 or not axes or max(axes) - min(axes) != len(axes) - 1:
        return False
    width = math.prod(x.shape[max(axes) + 1 :])
    return 1 < width <= _LONGEST_ROW and math.prod(x.shape[axis] for axis in axes) >= _FEWEST_ROWS


def _sum_rows(x: Array, axes: tuple[int, ...], dtype: kr.DType) -> Array:
    outer, width = math.prod(x.shape[: min(axes)]), math.prod(x.shape[max(axes) + 1 :])
    rows = x.reshape(outer, -1, width)
    whole = rows.shape[1] - rows.shape[1] % _ROWS_AT_ONCE
    partial = np.ones(_ROWS_AT_ONCE, x.dtype) @ rows[:, :whole].reshape(outer, _ROWS_AT_ONCE, -1)
    result = np.add.reduce(partial.reshape(outer, -1, width), 1, dtype)
    if whole < rows.shape[1]:
        result += np.add.reduce(rows[:, whole:], 1, dtype)
    return np.asarray(result)


@kr.kernel("Sum", "cpu")
def total(call: kr.KernelCall, x: Array) -> Array:
    axes = call.attrs["axis"]
    if "dtype" not in call.cache:
        call.cache["on_blas"] = _suits_blas(x, axes)
        # NumPy sums the trailing axes pairwise, and the others one element after another.
        last_kept = max((a for a in range(x.ndim) if a not in axes and x.shape[a] > 1), default=-1)
        terms = math.prod(x.shape[axis] for axis in axes if axis < last_kept)
        call.cache["dtype"] = running_dtype(x.dtype, terms)
    if call.cache["on_blas"]:
        return _sum_rows(x, axes, call.cache["dtype"])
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
