"""Cutting a window out of a tensor, and putting one in."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_cpu.kernels.precision import Array


def _index(kept: tuple[range, ...]) -> tuple[slice, ...]:
    # A range that runs back through 0 stops below 0, which a slice would count from the end.
    return tuple(
        slice(part.start, part.stop if part.stop >= 0 else None, part.step) if part else slice(0)
        for part in kept
    )


@kr.kernel("Slice", "cpu")
@kr.kernel("StridedSlice", "cpu")
def strided_slice(call: kr.KernelCall, x: Array) -> Array:
    if "index" not in call.cache:
        call.cache["index"] = (*_index(call.facts), ...)
    window: Array = x[call.cache["index"]]
    return window.copy()


@kr.kernel("StridedSliceUpdate", "cpu")
def strided_slice_update(call: kr.KernelCall, x: Array, update: Array) -> Array:
    result = x.copy()
    result[_index(call.facts)] = update.reshape([len(part) for part in call.facts])
    return result


def with_margins(x: Array, margins: Sequence[Sequence[int]], fill: complex) -> Array:
    """A copy of `x` with `fill` before and after it along each axis. No element is set twice."""
    sizes = [size + before + after for size, (before, after) in zip(x.shape, margins, strict=True)]
    result = np.empty(sizes, x.dtype)
    filler = np.asarray(fill).astype(x.dtype)
    inside: tuple[slice, ...] = ()
    for size, (before, after) in zip(x.shape, margins, strict=True):
        if before:
            result[*inside, :before] = filler
        if after:
            result[*inside, -after:] = filler
        inside += (slice(before, before + size),)
    result[inside] = x
    return result


@kr.kernel("PadV2", "cpu")
def pad(call: kr.KernelCall, x: Array) -> Array:
    return with_margins(x, call.attrs["paddings"], call.attrs["constant_value"])


@kr.kernel("MirrorPad", "cpu")
def mirror_pad(call: kr.KernelCall, x: Array) -> Any:
    return np.pad(x, call.attrs["paddings"], call.attrs["mode"]) if x.ndim else x


def _overlap(axis: int, start: int, size: int, length: int) -> tuple[tuple[slice, ...], ...]:
    """Where a window and an axis overlap, as an index into the whole and one into the window."""
    first = max(start, 0)
    stop = max(first, min(start + size, length))
    before = (slice(None),) * axis
    return (*before, slice(first, stop)), (*before, slice(first - start, stop - start))


@kr.kernel("DynamicSlice", "cpu")
def dynamic_slice(call: kr.KernelCall, x: Array, start: Array) -> Array:
    axis = call.attrs["axis"]
    in_whole, in_window = _overlap(axis, start.item(), call.attrs["size"], x.shape[axis])
    window = np.zeros(call.output.shape, x.dtype)
    window[in_window] = x[in_whole]
    return window


@kr.kernel("DynamicUpdateSlice", "cpu")
def dynamic_update_slice(call: kr.KernelCall, x: Array, update: Array, start: Array) -> Array:
    axis = call.attrs["axis"]
    in_whole, in_window = _overlap(axis, start.item(), update.shape[axis], x.shape[axis])
    x[in_whole] = update[in_window]
    return x
