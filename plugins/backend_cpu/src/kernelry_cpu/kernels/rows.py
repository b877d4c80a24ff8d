"""Combining a large array with one row that repeats along it, such as a bias."""

import numpy as np

from kernelry_cpu.kernels.precision import Array

# NumPy copies an operand that it broadcasts through a buffer, unless its rows are this long.
_LONG_ROW = 8192
# Below this many elements, making a long row costs more than it saves.
LARGE = 2 * _LONG_ROW


def repeats_along(row: Array, x: Array) -> bool:
    """Whether `row` broadcasts to `x`, which is large and contiguous, along leading axes only."""
    if x.size < LARGE or not x.flags.c_contiguous or not 1 < row.size < _LONG_ROW:
        return False
    first = next(axis for axis, size in enumerate(row.shape) if size > 1)
    return row.ndim <= x.ndim and row.shape[first:] == x.shape[first - row.ndim :]


def combine_rows(ufunc: np.ufunc, x: Array, row: Array, out: Array) -> Array:
    """`ufunc(x, row, out=out)` for contiguous arrays and a row that repeats along them."""
    tiled = row.reshape(1, -1).repeat(-(-_LONG_ROW // row.size), axis=0).reshape(-1)
    source, target, whole = x.reshape(-1), out.reshape(-1), x.size - x.size % tiled.size
    ufunc(source[:whole].reshape(-1, tiled.size), tiled, out=target[:whole].reshape(-1, tiled.size))
    ufunc(source[whole:], tiled[: x.size - whole], out=target[whole:])
    return out


def relu(x: Array, out: Array | None = None) -> Array:
    """`maximum(x, 0)`, which NumPy vectorises for a row of zeros but not for a lone one."""
    if x.size < LARGE or not x.flags.c_contiguous:
        return np.asarray(np.maximum(x, 0, out=out))
    zeros = np.zeros(_LONG_ROW, x.dtype)
    return combine_rows(np.maximum, x, zeros, np.empty_like(x) if out is None else out)
