"""Ops that rank elements, and those whose result's size depends on the values.

The latter stay on the device: only that size is read.
"""

import math

import kernelry as kr
from kernelry import Tensor
from kernelry.authoring import require
from kernelry_onnx.casting import as_int64
from kernelry_onnx.operands import Array, axis_of, integer, is_float
from kernelry_onnx.table import op


@op("TopK", const=[1], ignores=["sorted"])
def top_k(
    x: Tensor, count: Array | None = None, *, axis: int, k: int, largest: int = 1
) -> tuple[Tensor, Tensor]:
    """Of equal elements the earlier comes first, and NaN is the largest."""
    k = k if count is None else integer(count, "k")
    if largest:
        values, places = kr.top_k(x, k, axis=axis)
    else:
        opposite = kr.where(kr.isnan(x), -math.inf, -x) if is_float(x) else ~x
        places = kr.top_k(opposite, k, axis=axis).indices
        values = kr.take_along_axis(x, places, axis=axis)
    return values, as_int64(places)


def _true_places(x: Tensor) -> Tensor:
    """The row-major positions of the elements that are not zero."""
    flags = kr.astype(kr.astype(kr.reshape(x, x.size), kr.bool), kr.int32)
    ends = kr.cumulative_sum(flags)
    return kr.searchsorted(ends, kr.arange(int(ends[-1]) if x.size else 0), side="right")


@op("NonZero", reads_values=True)
def nonzero(x: Tensor) -> Tensor:
    places = _true_places(x)
    if not x.ndim or not places.size:
        return as_int64(kr.zeros((x.ndim, places.size), dtype=kr.int32))
    return as_int64(kr.stack(kr.unravel_index(places, x.shape)))


def _slices(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """Without an axis, an op works on the flattened tensor."""
    return (kr.reshape(x, x.size), 0) if axis is None else (x, axis_of(axis, x.ndim))


@op("Compress", reads_values=True)
def compress(x: Tensor, condition: Tensor, *, axis: int | None) -> Tensor:
    require(condition.ndim == 1, f"the condition must have 1 axis, not {condition.ndim}")
    x, axis = _slices(x, axis)
    return kr.gather(x, _true_places(condition[: x.shape[axis]]), axis=axis)


@op("Unique", reads_values=True)
def unique(x: Tensor, *, axis: int | None, sorted: int) -> tuple[Tensor, ...]:
    """The distinct slices, where each first is, which each slice is, and their counts."""
    x, axis = _slices(x, axis)
    count = x.shape[axis]
    rows = kr.reshape(kr.moveaxis(x, axis, 0), (count, x.size // max(count, 1)))
    columns = [kr.gather(rows, kr.asarray(column), axis=1) for column in range(rows.shape[1])]
    order = kr.lexsort(columns[::-1]) if columns else kr.arange(count)
    rows = kr.gather(rows, order)
    later, earlier = rows[1:], rows[:-1]
    differ = (later != earlier) & ((later == later) | (earlier == earlier))  # NaNs are equal.
    is_first = kr.concat([kr.ones(min(count, 1), dtype=kr.bool), kr.any(differ, axis=1)])
    firsts = kr.gather(order, _true_places(is_first))
    groups = kr.scatter_nd(order, kr.cumulative_sum(kr.astype(is_first, kr.int32)) - 1, count)
    if not sorted:
        by_arrival = kr.argsort(firsts)
        firsts, groups = kr.gather(firsts, by_arrival), kr.gather(kr.argsort(by_arrival), groups)
    found = firsts, groups, kr.bincount(groups, firsts.size)
    return kr.gather(x, firsts, axis=axis), *map(as_int64, found)
