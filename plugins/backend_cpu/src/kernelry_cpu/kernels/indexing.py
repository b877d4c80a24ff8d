"""Reading and writing at positions held in a tensor."""

import math

import numpy as np

import kernelry as kr
from kernelry_cpu.kernels.precision import Array, all_between, working_dtype


def take_or_zero(x: Array, indices: Array, axis: int = 0) -> Array:
    """`np.take`, with zeros for indices out of range."""
    if all_between(indices, 0, x.shape[axis]):
        return np.asarray(x.take(indices, axis))
    inside = (indices >= 0) & (indices < x.shape[axis])
    result = np.zeros((*x.shape[:axis], indices.size, *x.shape[axis + 1 :]), x.dtype)
    result[(slice(None),) * axis + (inside.reshape(-1),)] = np.take(x, indices[inside], axis)
    return result.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def ravel(coordinates: Array, shape: tuple[int, ...]) -> Array:
    """The row-major position in `shape` of each row of coordinates, or -1 if it lies outside."""
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)
    inside = np.all((coordinates >= 0) & (coordinates < np.array(shape, np.int64)), axis=-1)
    return np.where(inside, coordinates @ strides, -1)


def segment_sum(rows: Array, ids: Array, count: int) -> Array:
    """The sum of the rows with each id below `count`. Narrow floats add up in float32."""
    sums = np.zeros((count, *rows.shape[1:]), working_dtype(rows.dtype))
    (inside,) = np.nonzero((ids >= 0) & (ids < count))
    order = inside[np.argsort(ids[inside], kind="stable")]
    present, starts = np.unique(ids[order], return_index=True)
    sums[present] = np.add.reduceat(rows[order], starts, dtype=sums.dtype)
    return sums


def last_occurrence(ids: Array, size: int) -> Array:
    """For each id below `size`, its last position in the vector `ids`, or -1."""
    last = np.full(size, -1)
    (inside,) = np.nonzero((ids >= 0) & (ids < size))
    np.maximum.at(last, ids[inside], inside)
    return last


def _rows(x: Array, rank: int) -> Array:
    """`x` as a matrix whose rows run over its first `rank` axes."""
    return x.reshape(math.prod(x.shape[:rank]), math.prod(x.shape[rank:]))


@kr.kernel("GatherV2", "cpu")
def gather(call: kr.KernelCall, x: Array, indices: Array) -> Array:
    axis, batch_dims = call.attrs["axis"], call.attrs["batch_dims"]
    if batch_dims == 0:
        return take_or_zero(x, indices, axis)
    # Join the batch and the gathered axis, so that one flat index serves for both.
    parts = x.shape[:batch_dims], x.shape[batch_dims:axis], x.shape[axis + 1 :]
    batch, outer, inner = map(math.prod, parts)
    length = x.shape[axis]
    table = x.reshape(batch, outer, length, inner).swapaxes(0, 1)
    picks = _rows(indices, batch_dims)
    flat = np.where((picks >= 0) & (picks < length), picks + np.arange(batch)[:, None] * length, -1)
    return take_or_zero(table.reshape(outer, batch * length, inner), flat, 1).swapaxes(0, 1)


@kr.kernel("GatherNd", "cpu")
def gather_nd(call: kr.KernelCall, params: Array, indices: Array) -> Array:
    rank = indices.shape[-1]
    return take_or_zero(_rows(params, rank), ravel(indices, params.shape[:rank]))


@kr.kernel("RavelIndex", "cpu")
def ravel_index(call: kr.KernelCall, indices: Array) -> Array:
    return ravel(indices, call.attrs["shape"])


@kr.kernel("WrapIndex", "cpu")
def wrap_index(call: kr.KernelCall, indices: Array) -> Array:
    size = call.attrs["size"]
    if all_between(indices, 0, size):
        return indices
    return np.where((indices < 0) & (indices >= -size), indices + size, indices)


def _scattered_rows(call: kr.KernelCall, indices: Array, updates: Array) -> tuple[Array, Array]:
    """A scatter's updates as a matrix, and the row of the result that each goes to."""
    coordinates = indices[:, None] if indices.ndim == 1 else indices
    return _rows(updates, coordinates.ndim - 1), ravel(coordinates, call.facts).reshape(-1)


@kr.kernel("ScatterNd", "cpu")
def scatter_nd(call: kr.KernelCall, indices: Array, updates: Array) -> Array:
    rows, targets = _scattered_rows(call, indices, updates)
    return segment_sum(rows, targets, math.prod(call.facts))


@kr.kernel("TensorScatterUpdate", "cpu")
def tensor_scatter_update(
    call: kr.KernelCall, tensor: Array, indices: Array, updates: Array
) -> Array:
    rows, targets = _scattered_rows(call, indices, updates)
    result = _rows(tensor, len(call.facts)).copy()
    last = last_occurrence(targets, len(result))
    result[last >= 0] = rows[last[last >= 0]]
    return result


@kr.kernel("LastOccurrence", "cpu")
def find_last_occurrence(call: kr.KernelCall, ids: Array) -> Array:
    return last_occurrence(ids.reshape(-1), call.attrs["size"])


@kr.kernel("UnsortedSegmentSum", "cpu")
def unsorted_segment_sum(call: kr.KernelCall, x: Array, ids: Array) -> Array:
    return segment_sum(_rows(x, ids.ndim), ids.reshape(-1), call.attrs["num_segments"])
