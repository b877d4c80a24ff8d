"""Checks that the specs of the data-movement kernels share."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelry.dtypes import DType, dtype_name, kind_of
from kernelry.errors import DTypeError, InvalidArgumentError
from kernelry.specification import Meta
from kernelry.specs.checks import as_shape


def at_least(name: str, value: int, least: int) -> None:
    """Refuse a count below `least`."""
    if value < least:
        raise InvalidArgumentError(f"{name} must be at least {least}, got {value}")


def require_min_rank(meta: Meta, least: int, name: str) -> None:
    """Refuse an input with fewer than `least` axes."""
    if meta.ndim < least:
        raise InvalidArgumentError(f"{name} must have rank {least} or more, got shape {meta.shape}")


def as_margins(name: str, value: Any, count: int) -> tuple[tuple[int, int], ...]:
    """`count` pairs of sizes, each for before and after one axis."""
    pairs = [as_shape(pair, name) for pair in value] if isinstance(value, tuple) else None
    if pairs is None or len(pairs) != count or any(len(pair) != 2 for pair in pairs):
        raise InvalidArgumentError(f"{name} must be {count} (before, after) pairs, got {value!r}")
    return tuple((before, after) for before, after in pairs)


def as_element(name: str, value: Any, dtype: DType) -> Any:
    """`value` as a Python number of the dtype's kind. A fraction is truncated for integers."""
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, numbers.Number):
        raise InvalidArgumentError(f"{name} must be a number, got {value!r}")
    number: Any = value
    kind = kind_of(dtype)
    if kind == "c":
        return complex(number)
    if kind == "b":
        return bool(number)
    if isinstance(number, complex):
        raise DTypeError(f"{name} is {number}, which {dtype_name(dtype)} cannot hold")
    if kind == "f":
        return float(number)
    bits = 8 * dtype.itemsize
    low = -(2 ** (bits - 1)) if kind == "i" else 0
    if not low <= number < low + 2**bits:
        raise InvalidArgumentError(f"{name} is {number}, which {dtype_name(dtype)} cannot hold")
    return int(number)


def with_size(shape: Sequence[int], axis: int, *sizes: int) -> tuple[int, ...]:
    """`shape` with `sizes`, which may be none or several, in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def resolve_shape(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    """`shape` with its -1, if it has one, worked out so that it holds `size` elements."""
    if shape.count(-1) > 1 or any(length < -1 for length in shape):
        raise InvalidArgumentError(f"a shape may hold sizes and at most one -1, got {shape}")
    known = math.prod(length for length in shape if length != -1)
    if -1 in shape and known and size % known == 0:
        return with_size(shape, shape.index(-1), size // known)
    if -1 in shape or known != size:
        raise InvalidArgumentError(f"{size} elements cannot take the shape {shape}")
    return shape
