"""Gradients and composites of sorting, searching and counting."""

from typing import Any

import kernelry as kr
from kernelry_standard.kernels.indexing import undo_gather


@kr.gradient("TopK")
def top_k_gradient(
    call: kr.KernelCall, x: kr.Tensor, output: tuple[kr.Tensor, kr.Tensor]
) -> dict[str, Any]:
    positions, shape, last = output[1], x.shape, x.ndim - 1
    return {"x": lambda dy: undo_gather(dy[0], positions, shape, last, last)}


@kr.composite("Sort")
def sort(call: kr.KernelCall, x: kr.Tensor) -> kr.Tensor:
    lines = kr.moveaxis(x, call.attrs["axis"], -1)
    order = kr.argsort(lines, descending=call.attrs["descending"])
    ordered = kr.gather(lines, order, axis=-1, batch_dims=x.ndim - 1)
    return kr.moveaxis(ordered, -1, call.attrs["axis"])


@kr.composite("LowerBound")
def lower_bound(call: kr.KernelCall, rows: kr.Tensor, values: kr.Tensor) -> kr.Tensor:
    return kr.searchsorted(rows, values, side="left")


@kr.composite("UpperBound")
def upper_bound(call: kr.KernelCall, rows: kr.Tensor, values: kr.Tensor) -> kr.Tensor:
    return kr.searchsorted(rows, values, side="right")


@kr.gradient("Bincount")
@kr.gradient("DenseBincount")
def bincount_gradient(
    call: kr.KernelCall, x: kr.Tensor, weights: kr.Tensor | None, output: kr.Tensor
) -> dict[str, Any]:
    def pullback(dy: kr.Tensor) -> kr.Tensor:
        # Values without a bin are no mistake, so they read a zero put there for them.
        rows, size = dy.ndim - 1, call.attrs["size"]
        padded = kr.pad(dy, [(0, 0)] * rows + [(0, 1)])
        bins = kr.where((x >= 0) & (x < size), x, size)
        return kr.gather(padded, bins, axis=rows, batch_dims=rows)

    adds_weights = call.facts and not call.attrs.get("binary_output")
    return {"weights": pullback if adds_weights else None}


@kr.gradient("Unique")
def unique_gradient(
    call: kr.KernelCall, x: kr.Tensor, output: tuple[kr.Tensor, kr.Tensor]
) -> dict[str, Any]:
    axis, groups = call.attrs["axis"], output[1]

    def pullback(dy: tuple[kr.Tensor, kr.Tensor]) -> kr.Tensor:
        count = dy[0].shape[axis]
        from_end = kr.run_kernel("LastOccurrence", [kr.flip(groups)], {"size": count})
        first = groups.size - 1 - from_end
        return undo_gather(dy[0], first, call.inputs["x"].shape, axis, 0)

    return {"x": pullback}
