"""The dtype rule of the neural-network and image kernels, which compute in real floats."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernelry.dtypes import dtype_name, kind_of, promote
from kernelry.errors import DTypeError
from kernelry.specification import Meta


def common_float(**inputs: Meta | None) -> tuple[np.dtype[Any], dict[str, np.dtype[Any]]]:
    """Return the inputs' promoted dtype, float32 for integers, and the casts that lead to it."""
    present = {name: meta for name, meta in inputs.items() if meta is not None}
    for name, meta in present.items():
        if kind_of(meta.dtype) == "c":
            raise DTypeError(
                f"{name} must be real, but is {dtype_name(meta.dtype)}; "
                "work on its real and imaginary parts separately"
            )
    floats = [meta.dtype for meta in present.values() if kind_of(meta.dtype) == "f"]
    dtype = promote(*floats) if floats else np.dtype("float32")
    return dtype, {name: dtype for name, meta in present.items() if meta.dtype != dtype}
