"""Kernels on sparse tensors."""

import math
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_cpu.kernels.indexing import last_occurrence, ravel, segment_sum, take_or_zero
from kernelry_cpu.kernels.precision import Array


@kr.kernel("SparseFillEmptyRows", "cpu")
def sparse_fill_empty_rows(
    call: kr.KernelCall,
    indices: Array,
    values: Array,
    dense_shape: Array,
    default_value: Array,
) -> tuple[Array, ...]:
    rows, row_count = indices[:, 0], int(dense_shape[0])
    if row_count < 0 or np.any((rows < 0) | (rows >= row_count)):
        raise kr.InvalidArgumentError(
            f"SparseFillEmptyRows: indices must lie within the {row_count} rows of dense_shape"
        )
    empty = np.bincount(rows, minlength=row_count) == 0
    added = np.zeros((np.count_nonzero(empty), indices.shape[1]), indices.dtype)
    added[:, 0] = np.flatnonzero(empty)
    all_indices = np.concatenate([indices, added])
    all_values = np.concatenate([values, np.full(len(added), default_value)])
    order = np.argsort(all_indices[:, 0], kind="stable")
    return all_indices[order], all_values[order], empty, np.argsort(order)[: len(values)]


@kr.kernel("SparseReshape", "cpu")
def sparse_reshape(
    call: kr.KernelCall, indices: Array, input_shape: Array, new_shape: Array
) -> tuple[Array, Array]:
    old, new = tuple(input_shape.tolist()), new_shape.tolist()
    size, known = math.prod(old), math.prod(length for length in new if length != -1)
    if new.count(-1) == 1 and known > 0:
        new[new.index(-1)] = size // known
    if min([*old, *new], default=0) < 0 or math.prod(new) != size:
        raise kr.InvalidArgumentError(
            f"SparseReshape: a tensor of shape {old} cannot take the shape {new_shape.tolist()}, "
            "which may hold one -1 and must give as many elements"
        )
    if max(math.prod(length or 1 for length in shape) for shape in (old, new)) >= 2**63:
        raise kr.LimitError(f"SparseReshape: {old} or {new} is past the limit of 2**63 positions")
    positions = ravel(indices, old)
    if np.any(positions < 0):
        raise kr.InvalidArgumentError(f"SparseReshape: input_indices must lie within {old}")
    strides = np.array([math.prod(new[axis + 1 :]) for axis in range(len(new))], np.int64)
    return positions[:, None] // strides % np.array(new, np.int64), np.array(new)


@kr.kernel("SparseSegmentSum", "cpu")
@kr.kernel("SparseSegmentMean", "cpu")
def sparse_segment_reduce(call: kr.KernelCall, data: Array, indices: Array, ids: Array) -> Any:
    if np.any(np.diff(ids, prepend=0) < 0):
        raise kr.InvalidArgumentError(f"{call.kernel}: segment_ids must be in order, from 0 up")
    counts = np.bincount(ids)
    sums = segment_sum(take_or_zero(data, indices), ids, len(counts))
    return sums if call.kernel == "SparseSegmentSum" else (sums.T / np.maximum(counts, 1)).T


@kr.kernel("SparseToDense", "cpu")
def sparse_to_dense(
    call: kr.KernelCall, indices: Array, values: Array, default_value: Array
) -> Array:
    targets = ravel(indices.reshape(call.facts), call.output.shape)
    # The default comes last, where the -1 of a place without a value finds it.
    choices = np.append(np.broadcast_to(values, targets.shape), default_value)
    return choices[last_occurrence(targets, call.output.size)]
