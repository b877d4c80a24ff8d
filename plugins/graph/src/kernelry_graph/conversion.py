"""Turning what users pass as feeds and constants into arrays."""

from typing import Any

import numpy as np

import kernelry as kr
from kernelry_graph.attributes import Array, DType
from kernelry_graph.errors import GraphError

_PYTHON_DEFAULTS = {"f": np.float32, "i": np.int32, "c": np.complex64}


def as_array(value: Any, dtype: DType | None, what: str) -> Array:
    """Convert a value, rounding floats if need be but never changing an integer or a bool.

    Without a dtype, arrays keep theirs and Python numbers become float32 or int32.
    """
    try:
        array = np.asarray(value.numpy() if isinstance(value, kr.Tensor) else value)
    except (ValueError, TypeError) as error:
        raise GraphError(f"{what} is not an array: {error}") from None
    if array.dtype.kind not in "biufc":
        raise GraphError(f"{what} must hold numbers, but has dtype {array.dtype}")
    if dtype is None:
        typed = isinstance(value, np.ndarray | np.generic | kr.Tensor)
        default = None if typed else _PYTHON_DEFAULTS.get(array.dtype.kind)
        dtype = np.dtype(default or array.dtype.newbyteorder("="))
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise GraphError(f"{what} is complex, but must have dtype {dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if dtype.kind in "biu" and not np.array_equal(converted, array):
        raise GraphError(f"{what} has {array.dtype} values that its dtype {dtype} cannot hold")
    return converted
