"""The dtypes that cpu kernels compute in, and whether values fit a range."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelry.dtypes import DType, kind_of

Array: TypeAlias = NDArray[Any]

# NumPy adds one element after another, except along the last axis of a sum. Past this many
# terms, the rounding errors of float32 would show.
_LONG_RUN = 4096


def working_dtype(dtype: DType) -> DType:
    """float32 for a shorter float, and otherwise the dtype itself."""
    return np.dtype("float32") if dtype.itemsize < 4 and kind_of(dtype) == "f" else dtype


def widen(x: Array) -> Array:
    """The array in its working dtype, so that a result is rounded only once."""
    return x if x.itemsize >= 4 else x.astype(working_dtype(x.dtype), copy=False)


def all_between(x: Array, low: int, high: int) -> bool:
    """Whether every element is at least `low` and below `high`, which a NaN is not."""
    # On a small array, `argmin` takes a third of the time of `min`.
    return not x.size or bool(low <= x.item(x.argmin()) and x.item(x.argmax()) < high)


def running_dtype(dtype: DType, terms: int) -> DType:
    """The dtype in which to combine this many terms one after another."""
    if terms > _LONG_RUN and kind_of(dtype) in "fc":
        return np.promote_types(working_dtype(dtype), np.float64)
    return working_dtype(dtype)
