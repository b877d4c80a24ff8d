"""Kernels on ragged tensors."""

from typing import Any

import numpy as np

import kernelry as kr
from kernelry_cpu.kernels.precision import Array


def _splits(lengths: Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _places_in_rows(lengths: Array) -> Any:
    """0, 1, 2, ... for each row in turn."""
    splits = _splits(lengths)
    return np.arange(splits[-1]) - np.repeat(splits[:-1], lengths)


def _check_splits(call: kr.KernelCall, splits: Array, available: int) -> None:
    if splits.size == 0 or np.any(np.diff(splits, prepend=0) < 0) or splits[-1] > available:
        raise kr.InvalidArgumentError(
            f"{call.kernel}: row splits must be in order and from 0 to {available}, the size of "
            f"the next level, got {np.array2string(splits, threshold=20)}"
        )


@kr.kernel("RaggedGather", "cpu")
def ragged_gather(
    call: kr.KernelCall, levels: list[Array], values: Array, indices: Array
) -> tuple[Array, ...]:
    sizes = [len(splits) - 1 for splits in levels] + [len(values)]
    rows = indices.reshape(-1)
    if np.any((rows < 0) | (rows >= sizes[0])):
        raise kr.IndexingError(f"RaggedGather: indices must lie within the {sizes[0]} rows")
    # Each axis of `indices` after the first becomes a level whose rows have one length.
    gathered = [
        np.arange(np.prod(indices.shape[:axis]) + 1) * indices.shape[axis]
        for axis in range(1, indices.ndim)
    ]
    for level, available in zip(levels, sizes[1:], strict=True):
        splits = level.astype(np.int64)
        _check_splits(call, splits, available)
        lengths = splits[rows + 1] - splits[rows]
        gathered.append(_splits(lengths))
        rows = np.repeat(splits[rows], lengths) + _places_in_rows(lengths)
    return *gathered[indices.ndim == 0 :], values[rows]


@kr.kernel("RaggedRange", "cpu")
def ragged_range(call: kr.KernelCall, *bounds: Array) -> tuple[Array, Array]:
    starts, limits, deltas = np.broadcast_arrays(*(bound.reshape(-1) for bound in bounds))
    steps = np.ceil((limits.astype(np.float64) - starts) / deltas)
    if not np.isfinite(steps).all() or steps.clip(0).sum() >= 2**31:
        raise kr.InvalidArgumentError(
            "RaggedRange: the bounds must be finite, no delta 0, and the values fewer than 2**31"
        )
    lengths = steps.clip(0).astype(np.int64)
    values = np.repeat(starts, lengths) + _places_in_rows(lengths) * np.repeat(deltas, lengths)
    return _splits(lengths), values


def _row_lengths(call: kr.KernelCall, kind: str, partition: Array, rows: int) -> Any:
    """The length of each of `rows` rows, from either kind of partition."""
    if kind == "ROW_SPLITS":
        valid = len(partition) == rows + 1 and partition[0] == 0
    else:
        valid = partition.max(initial=-1) < rows
    if not valid or np.any(np.diff(partition, prepend=0) < 0):
        raise kr.InvalidArgumentError(
            f"{call.kernel}: {np.array2string(partition, threshold=20)} is not a valid "
            f"{kind} partition into {rows} rows"
        )
    return np.diff(partition) if kind == "ROW_SPLITS" else np.bincount(partition, minlength=rows)


@kr.kernel("RaggedTensorToTensor", "cpu")
def ragged_tensor_to_tensor(
    call: kr.KernelCall,
    shape: Array,
    values: Array,
    default_value: Array,
    partitions: list[Array],
) -> Array:
    levels = list(zip(call.attrs["row_partition_types"], partitions, strict=True))
    sized = levels[0][0] == "FIRST_DIM_SIZE"
    row_count = max(int(partitions[0]) if sized else len(partitions[0]) - 1, 0)
    natural, coordinates = [row_count], [np.arange(row_count)]
    for kind, partition in levels[sized:]:
        lengths = _row_lengths(call, kind, partition.astype(np.int64), len(coordinates[0]))
        natural.append(lengths.max(initial=0))
        coordinates = [np.repeat(axis, lengths) for axis in coordinates]
        coordinates.append(_places_in_rows(lengths))
    count = len(coordinates[0])
    sizes = np.where(shape < 0, [*natural, *values.shape[1:]], shape).tolist()
    if count > len(values) or tuple(sizes[len(natural) :]) != values.shape[1:]:
        raise kr.InvalidArgumentError(
            f"RaggedTensorToTensor: values of shape {values.shape} do not suit partitions of "
            f"{count} values and the shape {sizes}"
        )
    kept = np.all([axis < size for axis, size in zip(coordinates, sizes, strict=False)], axis=0)
    result = np.full(sizes, default_value)
    result[tuple(axis[kept] for axis in coordinates)] = values[:count][kept]
    return result
