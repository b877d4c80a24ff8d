"""Gathers and scatters. A negative index counts from the end.

An index that is out of range is an error if the host knows it, as it does a feed, or a position
from a shape. One on the device reads 0 and writes nothing, as everywhere in kernelry.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import kernelry as kr
from kernelry import Tensor
from kernelry.authoring import require, run
from kernelry_onnx.casting import as_int64
from kernelry_onnx.operands import Array, axis_of
from kernelry_onnx.table import op
from kernelry_standard import formulas

_COMBINE = {
    "none": None,
    "add": kr.add,
    "mean": kr.add,
    "mul": kr.multiply,
    "max": kr.maximum,
    "min": kr.minimum,
}
_REDUCTIONS: dict[str, Any] = {"accepts": {"reduction": _COMBINE}}


def _check_range(indices: Tensor | Array, sizes: int | Sequence[int], x: Tensor | Array) -> None:
    if isinstance(indices, np.ndarray):
        outside = indices[(indices >= sizes) | (indices < np.negative(sizes))]
        if outside.size:
            raise kr.IndexingError(f"index {outside[0]} is out of range for shape {list(x.shape)}")


def _check_along(x: Tensor | Array, indices: Tensor | Array, *_: Any, axis: int) -> None:
    _check_range(indices, x.shape[axis_of(axis, x.ndim)], x)


def _check_coordinates(
    x: Tensor | Array, indices: Tensor | Array, *_: Any, batch_dims: int = 0
) -> None:
    require(0 <= batch_dims < min(x.ndim, indices.ndim), f"no axis follows {batch_dims} of batch")
    sizes = x.shape[batch_dims:][: indices.shape[-1]]
    fits = len(sizes) == indices.shape[-1]
    require(fits, f"indices of shape {list(indices.shape)} don't fit {list(x.shape)}")
    _check_range(indices, sizes, x)


@op("Gather", check=_check_along)
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return kr.take(x, indices, axis=axis)


def _element_places(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, x.ndim)
    fits = indices.ndim == x.ndim and all(
        other == axis or size <= x.shape[other] for other, size in enumerate(indices.shape)
    )
    require(fits, f"indices of shape {list(indices.shape)} don't fit {list(x.shape)}")
    return formulas.element_places(x.shape, axis, run("WrapIndex", indices, size=x.shape[axis]))


@op("GatherElements", check=_check_along)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    if axis_of(axis, x.ndim) == x.ndim - 1 and x.shape[:-1] == indices.shape[:-1]:
        return kr.take_along_axis(x, indices)
    return kr.gather(kr.reshape(x, x.size), _element_places(x, indices, axis))


def _row_places(indices: Tensor, shape: Sequence[int]) -> tuple[Tensor, int, Sequence[int]]:
    """The row that each list of coordinates names, the number of rows, and a row's shape."""
    outer, inner = shape[: indices.shape[-1]], shape[indices.shape[-1] :]
    indices = run("ToIndex", indices)
    wrapped = kr.where(indices < 0, indices + kr.asarray(np.array(outer, np.int32)), indices)
    return run("RavelIndex", wrapped, shape=outer), math.prod(outer), inner


@op("GatherND", check=_check_coordinates)
def gather_coordinates(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    places, count, inner = _row_places(indices, x.shape[batch_dims:])
    rows = kr.reshape(x, (*x.shape[:batch_dims], count, *inner))
    return kr.gather(rows, places, axis=batch_dims, batch_dims=batch_dims)


def _scatter(
    x: Tensor, places: Tensor, updates: Tensor, count: int, inner: Sequence[int], reduction: str
) -> Tensor:
    expected = [*places.shape, *inner]
    require(list(updates.shape) == expected, f"updates must have shape {expected}")
    ids = kr.reshape(places, places.size)
    rows, updates = kr.reshape(x, (count, *inner)), kr.reshape(updates, (ids.size, *inner))
    average = reduction == "mean"
    if average and x.dtype.kind in "iu" and x.dtype.itemsize < 8:
        rows, updates = as_int64(rows), as_int64(updates)  # Their sum may not fit their dtype.
    written = formulas.write_rows(rows, ids, updates, _COMBINE[reduction], average=average)
    return kr.reshape(kr.astype(written, x.dtype, copy=False), x.shape)


@op("Scatter", "ScatterElements", check=_check_along, **_REDUCTIONS)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    return _scatter(x, _element_places(x, indices, axis), updates, x.size, (), reduction)


@op("ScatterND", check=_check_coordinates, **_REDUCTIONS)
def scatter_coordinates(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    places, count, inner = _row_places(indices, x.shape)
    return _scatter(x, places, updates, count, inner, reduction)


@op("TensorScatter", accepts={"mode": ("linear", "circular")})
def write_to_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str
) -> Tensor:
    """Each sample's update goes along `axis` from its own start."""
    axis = axis_of(axis, cache.ndim)
    require(axis > 0, "axis must not be that of the batch")
    room = cache.shape[axis]
    others = [(*each.shape[:axis], *each.shape[axis + 1 :]) for each in (cache, update)]
    fits = others[0] == others[1] and update.shape[axis] <= room
    require(fits, f"an update of shape {list(update.shape)} doesn't fit {list(cache.shape)}")
    starts = kr.zeros(cache.shape[0], dtype=kr.int32) if starts is None else starts
    if mode == "linear" and cache.shape[0] == 1:
        return kr.dynamic_update_slice(cache, update, starts, axis=axis)
    starts = run("ToIndex", starts % room if mode == "circular" else starts)
    sources = kr.arange(room) - kr.reshape(starts, (cache.shape[0], 1))
    sources = sources % room if mode == "circular" else sources
    shape = [size if at in (0, axis) else 1 for at, size in enumerate(cache.shape)]
    is_new = kr.reshape((sources >= 0) & (sources < update.shape[axis]), shape)
    within = kr.clip(sources, 0, max(update.shape[axis] - 1, 0))
    return kr.where(is_new, kr.gather(update, within, axis=axis, batch_dims=1), cache)


@op("ReverseSequence", accepts={"batch_axis": (0, 1), "time_axis": (0, 1)})
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    require(batch_axis != time_axis, "batch_axis and time_axis must differ")
    return formulas.reverse_sequences(x, lengths, batch_axis, time_axis)
