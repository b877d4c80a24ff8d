"""Sorting, searching and counting.

An operator whose shape depends on data reads one number, that size, and computes on the device.
"""

from collections.abc import Sequence
from typing import Any

import kernelry as kr
from kernelry.authoring import run
from kernelry_torch.aten.operands import (
    Operand,
    as_dtype,
    decline_unless,
    flat,
    kind,
    overloads,
    widen,
    with_axis,
)
from kernelry_torch.aten.table import aten, mapping

Pair = tuple[kr.Tensor, kr.Tensor]


@mapping(aten.sort.default, aten.sort.stable)
def sort(x: kr.Tensor, dim: int, descending: bool = False, *, stable: bool | None = None) -> Pair:
    x = with_axis(x)
    order = kr.argsort(x, axis=dim, descending=descending)
    return kr.take_along_axis(x, order, axis=dim), order


@mapping(aten.topk.default)
def top_k(x: kr.Tensor, k: int, dim: int, largest: bool, _: bool) -> Sequence[kr.Tensor]:
    if largest:
        return kr.top_k(with_axis(x), k, axis=dim)
    return [kr.gather(each, kr.arange(k), axis=dim) for each in sort(x, dim)]


def _ranked(x: kr.Tensor, dim: int, choose: Any) -> Pair:
    """From each line in order, the element and index at the rank that `choose` gives for it."""
    values, order = sort(kr.moveaxis(with_axis(x), dim, -1), -1)
    rank = kr.broadcast_to(choose(values), values.shape[:-1])
    last = values.ndim - 1
    value, index = (kr.gather(each, rank, axis=last, batch_dims=last) for each in (values, order))
    return value, index


@mapping(aten.kthvalue.default)
def kth_value(x: kr.Tensor, k: int, dim: int, _: bool) -> Pair:
    return _ranked(x, dim, lambda _: k - 1)


def _numbers(ordered: kr.Tensor) -> kr.Tensor:
    return kr.count_nonzero(ordered == ordered, axis=-1)


def _middle_or_nan(ordered: kr.Tensor) -> kr.Tensor:
    count = _numbers(ordered)
    return kr.where(count < ordered.shape[-1], count, (count - 1) // 2)


def _middle_number(ordered: kr.Tensor) -> kr.Tensor:
    return kr.maximum(_numbers(ordered) - 1, 0) // 2


def _commonest(ordered: kr.Tensor) -> kr.Tensor:
    """The end of the first of the longest runs."""
    starts, stops = (run("SearchSorted", ordered, ordered, side=side) for side in ("left", "right"))
    return kr.argmax(stops - starts, axis=-1) + kr.max(stops - starts, axis=-1) - 1


def _register_rank(packet: Any, choose: Any) -> None:
    def of_all(x: kr.Tensor) -> kr.Tensor:
        decline_unless(x.size, "there are no elements")
        return _ranked(flat(x), 0, choose)[0]

    mapping(packet.default)(of_all)
    mapping(packet.dim)(lambda x, dim, _: _ranked(x, dim, choose))


_register_rank(aten.median, _middle_or_nan)
_register_rank(aten.nanmedian, _middle_number)
mapping(aten.mode.default)(lambda x, dim, _: _ranked(x, dim, _commonest))


@mapping(*overloads(aten.searchsorted))
def search_sorted(
    ordered: kr.Tensor,
    values: Operand,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: kr.Tensor | None = None,
) -> kr.Tensor:
    if sorter is not None:
        ordered = kr.take_along_axis(ordered, sorter)
    if not isinstance(values, kr.Tensor):
        values = kr.asarray(values, dtype=kr.result_type(ordered, values))
    return run("SearchSorted", ordered, values, side=side or ("right" if right else "left"))


@mapping(*overloads(aten.bucketize))
def bucketize(values: Operand, boundaries: kr.Tensor, **options: Any) -> kr.Tensor:
    return search_sorted(boundaries, values, **options)


@mapping(aten.isin.Tensor_Tensor, promote=True)
def is_in(x: kr.Tensor, members: kr.Tensor, *, assume_unique: bool, invert: bool) -> Any:
    if not members.size:
        return invert
    members = kr.sort(flat(members))
    nearest = kr.gather(members, kr.minimum(kr.searchsorted(members, x), members.size - 1))
    return nearest != x if invert else nearest == x


def _repeated(counts: kr.Tensor, total: int | None = None) -> kr.Tensor:
    """Each position of a vector, as often as it counts. Past their sum, the vector's length."""
    ends = kr.cumulative_sum(as_dtype(counts, kr.int32))
    if total is None:
        total = int(ends[-1]) if ends.size else 0
    return kr.searchsorted(ends, kr.arange(total), side="right")


@mapping(aten.repeat_interleave.Tensor)
def repeat_interleave(counts: kr.Tensor, *, output_size: int | None) -> kr.Tensor:
    if output_size is None and counts.size and int(kr.min(counts)) < 0:
        raise kr.InvalidArgumentError("repeat_interleave: repeats can not be negative")
    return as_dtype(_repeated(counts, output_size), counts.dtype)


def _coordinates(places: kr.Tensor, shape: Sequence[int]) -> kr.Tensor:
    columns = []
    for size in reversed(shape):
        columns.append(places % max(size, 1))
        places = places // max(size, 1)
    return kr.stack(columns[::-1], axis=1) if columns else kr.zeros((places.size, 0), dtype="int32")


def places_of(x: kr.Tensor) -> kr.Tensor:
    """The coordinates of the elements that are not zero, a row each."""
    return _coordinates(_repeated(as_dtype(flat(x), kr.bool)), x.shape)


@mapping(aten.nonzero.default)
def nonzero(x: kr.Tensor) -> kr.Tensor:
    return as_dtype(places_of(x), kr.int64)


@mapping(aten.nonzero_static.default)
def nonzero_static(x: kr.Tensor, *, size: int, fill_value: int) -> kr.Tensor:
    places = _repeated(as_dtype(flat(x), kr.bool), size)
    return kr.where(
        places[:, None] < x.size, as_dtype(_coordinates(places, x.shape), kr.int64), fill_value
    )


def _runs(rows: kr.Tensor) -> tuple[kr.Tensor, ...]:
    """Of the runs of equal rows: the first row of each, the run of each row, and their lengths."""
    differs = kr.any(rows[1:] != rows[:-1], axis=tuple(range(1, rows.ndim)))
    begins = kr.concat([kr.ones(min(rows.shape[0], 1), dtype=kr.bool), differs])
    starts, inverse = _repeated(begins), kr.cumulative_sum(begins) - 1
    return kr.gather(rows, starts), inverse, kr.bincount(inverse, starts.size)


def _unique(
    x: kr.Tensor, dim: int | None, consecutive: bool, with_inverse: bool, with_counts: bool
) -> tuple[kr.Tensor, ...]:
    decline_unless(dim is None or x.size, "there are no slices to compare")
    rows = flat(x) if dim is None else kr.moveaxis(x, dim, 0)
    if consecutive or not x.size:
        order = kr.arange(rows.shape[0])
    else:
        order = kr.lexsort(kr.unstack(kr.reshape(rows, (rows.shape[0], -1)), axis=1)[::-1])
    values, inverse, counts = _runs(kr.gather(rows, order))
    inverse = as_dtype(kr.scatter_update(inverse, order, inverse), kr.int64)
    nothing = kr.zeros(0, dtype=kr.int64)
    if dim is not None:
        return kr.moveaxis(values, 0, dim), inverse, as_dtype(counts, kr.int64)
    inverse = kr.reshape(inverse, x.shape) if with_inverse else nothing
    return values, inverse, as_dtype(counts, kr.int64) if with_counts else nothing


mapping(aten._unique.default)(lambda x, _, inverse: _unique(x, None, False, inverse, False)[:2])
mapping(aten._unique2.default)(lambda x, _, *wanted: _unique(x, None, False, *wanted))
mapping(aten.unique_dim.default)(lambda x, dim, _, *wanted: _unique(x, dim, False, *wanted))
mapping(aten.unique_consecutive.default)(
    lambda x, inverse, counts, dim: _unique(x, dim, True, inverse, counts)
)


@mapping(aten.bincount.default)
def bincount(x: kr.Tensor, weights: kr.Tensor | None, least: int) -> kr.Tensor:
    if x.ndim != 1 or kind(x) not in "iu" or (x.size and int(kr.min(x)) < 0):
        raise kr.InvalidArgumentError("bincount takes a vector of integers, none of them negative")
    size = max(int(kr.max(x)) + 1 if x.size else 0, least)
    if weights is None or not x.size:
        return as_dtype(kr.bincount(x, size), kr.int64)
    dtype = kr.float32 if weights.dtype == kr.float32 else kr.float64
    return kr.bincount(x, size, weights=as_dtype(weights, dtype))


@mapping(aten.histc.default)
def histogram(x: kr.Tensor, bins: int, low: Operand, high: Operand) -> Any:
    if not x.size:
        return 0
    x = flat(widen(x))
    if low == high:
        low, high = kr.min(x), kr.max(x)
        low, high = kr.where(low == high, low - 1, low), kr.where(low == high, high + 1, high)
    place = kr.minimum(kr.astype((x - low) * bins / (high - low), kr.int32), bins - 1)
    return kr.bincount(kr.where((x >= low) & (x <= high), place, bins), bins + 1)[:bins]
