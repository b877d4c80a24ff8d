"""Gradients and composites of the gathers and scatters."""

import math
from functools import partial
from typing import Any

import kernelry as kr


def as_rows(x: kr.Tensor, rank: int) -> kr.Tensor:
    """`x` as a matrix whose rows run over its first `rank` axes."""
    return kr.reshape(x, (math.prod(x.shape[:rank]), math.prod(x.shape[rank:])))


def ravel(coordinates: kr.Tensor, shape: tuple[int, ...]) -> kr.Tensor:
    """The vector of row-major positions in `shape` that the coordinates name; -1 if outside."""
    if len(shape) == 1:
        return kr.reshape(coordinates, coordinates.size)
    positions = kr.run_kernel("RavelIndex", [coordinates], {"shape": shape})
    return kr.reshape(positions, positions.size)


def _swap(x: kr.Tensor, axis: int) -> kr.Tensor:
    """`x` with `axis` and the next exchanged, which moves nothing if either has size 1."""
    before, (first, second), after = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    if 1 in (first, second):
        return kr.reshape(x, (*before, second, first, *after))
    return kr.moveaxis(x, axis, axis + 1)


def undo_gather(
    dy: kr.Tensor, indices: kr.Tensor, shape: tuple[int, ...], axis: int, batch_dims: int
) -> kr.Tensor:
    """The gradient of GatherV2 from a tensor of `shape`: `dy` added up where it was read."""
    batch, outer, inner = map(
        math.prod, (shape[:batch_dims], shape[batch_dims:axis], shape[axis + 1 :])
    )
    ids = as_rows(indices, batch_dims)
    rows = as_rows(_swap(kr.reshape(dy, (batch, outer, ids.shape[1], inner)), 1), 2)
    if batch > 1:
        members = kr.broadcast_to(kr.reshape(kr.arange(batch), (batch, 1)), ids.shape)
        ids = ravel(kr.stack([members, ids], axis=-1), (batch, shape[axis]))
    sums = kr.segment_sum(rows, kr.reshape(ids, ids.size), batch * shape[axis])
    return kr.reshape(_swap(kr.reshape(sums, (batch, shape[axis], outer, inner)), 1), shape)


@kr.gradient("GatherV2")
def gather_gradient(
    call: kr.KernelCall, x: kr.Tensor, indices: kr.Tensor, output: kr.Tensor
) -> dict[str, Any]:
    return {"x": partial(undo_gather, indices=indices, shape=x.shape, **call.attrs)}


@kr.composite("GatherNd")
def gather_nd(call: kr.KernelCall, params: kr.Tensor, indices: kr.Tensor) -> kr.Tensor:
    rank = indices.shape[-1]
    rows = kr.gather(as_rows(params, rank), ravel(indices, params.shape[:rank]))
    return kr.reshape(rows, call.output.shape)


@kr.gradient("GatherNd")
def gather_nd_gradient(
    call: kr.KernelCall, params: kr.Tensor, indices: kr.Tensor, output: kr.Tensor
) -> dict[str, Any]:
    # With a leading axis, a lone row of coordinates is not taken for a list of positions.
    shape = params.shape
    return {"params": lambda dy: kr.scatter_nd(indices[None], dy[None], shape)}


@kr.composite("ScatterNd")
def scatter_nd(call: kr.KernelCall, indices: kr.Tensor, updates: kr.Tensor) -> kr.Tensor:
    rows = as_rows(updates, max(indices.ndim - 1, 1))
    if rows.dtype == kr.bool:
        rows = kr.astype(rows, kr.int32)
    sums = kr.segment_sum(rows, ravel(indices, call.facts), math.prod(call.facts))
    return kr.reshape(kr.astype(sums, updates.dtype, copy=False), call.output.shape)


def _read_back(dy: kr.Tensor, indices: kr.Tensor) -> kr.Tensor:
    return kr.gather(dy, indices) if indices.ndim == 1 else kr.gather_nd(dy, indices)


@kr.gradient("ScatterNd")
def scatter_nd_gradient(
    call: kr.KernelCall, indices: kr.Tensor, updates: kr.Tensor, output: kr.Tensor
) -> dict[str, Any]:
    return {"updates": lambda dy: _read_back(dy, indices)}


@kr.gradient("TensorScatterUpdate")
def tensor_scatter_update_gradient(
    call: kr.KernelCall,
    tensor: kr.Tensor,
    indices: kr.Tensor,
    updates: kr.Tensor,
    output: kr.Tensor,
) -> dict[str, Any]:
    meta = call.inputs["updates"]

    def to_updates(dy: kr.Tensor) -> kr.Tensor:
        ids = ravel(indices, call.facts)
        last = kr.run_kernel("LastOccurrence", [ids], {"size": math.prod(call.facts)})
        survived = kr.gather(last, ids) == kr.arange(ids.size)
        rows = kr.gather(as_rows(dy, len(call.facts)), ids)
        return kr.reshape(kr.where(survived[:, None], rows, kr.zeros_like(rows)), meta.shape)

    return {
        "tensor": lambda dy: kr.scatter_update(dy, indices, kr.zeros(meta.shape, dtype=meta.dtype)),
        "updates": to_updates,
    }


@kr.gradient("UnsortedSegmentSum")
def segment_sum_gradient(
    call: kr.KernelCall, x: kr.Tensor, segment_ids: kr.Tensor, output: kr.Tensor
) -> dict[str, Any]:
    return {"x": lambda dy: kr.gather(dy, segment_ids)}
