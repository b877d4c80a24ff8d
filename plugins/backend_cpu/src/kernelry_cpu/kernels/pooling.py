"""NumPy kernels: the pooling family."""

import math

import numpy as np

import kernelry as kr
from kernelry_cpu.kernels.precision import Array
from kernelry_cpu.kernels.windows import (
    channels_last,
    in_layout,
    lowest,
    scatter_sum,
    taps,
    windows,
    winners,
    writable_windows,
)

# Up to this many taps, a pass for each beats NumPy's reduction over short strided axes.
_FEW_TAPS = 64


def _reduce(combine: np.ufunc, x: Array, geometry: kr.Geometry, fill: float) -> Array:
    view = windows(x, geometry, fill)
    if geometry.taps > _FEW_TAPS:
        # One axis at a time, so that no sum runs over more terms than one side of the window.
        for _ in geometry.window:
            view = combine.reduce(view, axis=-2)
        return view
    first, *others = taps(geometry)
    result: Array = view[first].copy()
    for tap in others:
        combine(result, view[tap], out=result)
    return result


def _counts(geometry: kr.Geometry, like: Array) -> Array:
    """How many of each window's taps are not padding, as [*out_size, 1]."""
    counts = np.ones((), like.dtype)
    for size, out_size, window, stride, dilation, before in geometry.axes:
        at = np.add.outer(np.arange(out_size) * stride - before, np.arange(window) * dilation)
        counts = np.multiply.outer(counts, ((at >= 0) & (at < size)).sum(axis=1, dtype=like.dtype))
    return counts[..., None]


@kr.kernel("MaxPool", "cpu")
@kr.kernel("MaxPool3D", "cpu")
def max_pool(call: kr.KernelCall, x: Array) -> Array:
    x = channels_last(x, call.facts)
    return in_layout(_reduce(np.maximum, x, call.facts, lowest(x.dtype)), call.facts)


@kr.kernel("AvgPool", "cpu")
@kr.kernel("AvgPool3D", "cpu")
def average_pool(call: kr.KernelCall, x: Array) -> Array:
    sums = _reduce(np.add, channels_last(x, call.facts), call.facts, 0)
    return in_layout(sums / _counts(call.facts, sums), call.facts)


@kr.kernel("MaxPoolWithArgmax", "cpu")
@kr.kernel("MaxPool3DWithArgmax", "cpu")
def max_pool_with_argmax(call: kr.KernelCall, x: Array) -> tuple[Array, Array]:
    if not call.attrs["propagate_nan"]:
        x = np.fmax(x, x.dtype.type(lowest(x.dtype)))
    values, _, indices = winners(x, call.facts)
    if not call.attrs["include_batch_in_index"]:
        indices = np.where(indices < 0, -1, indices % max(1, math.prod(x.shape[1:])))
    return values, indices


@kr.kernel("MaxPoolGrad", "cpu")
@kr.kernel("MaxPool3DGrad", "cpu")
def max_pool_gradient(call: kr.KernelCall, dy: Array, x: Array, output: Array | None) -> Array:
    return scatter_sum(dy, winners(x, call.facts).indices, x.size)


@kr.kernel("AvgPoolGrad", "cpu")
@kr.kernel("AvgPool3DGrad", "cpu")
def average_pool_gradient(call: kr.KernelCall, dy: Array, x: Array) -> Array:
    geometry: kr.Geometry = call.facts
    dy = channels_last(dy, geometry)
    share = dy / _counts(geometry, dy)
    view, result = writable_windows(geometry.in_channels, geometry, dy.dtype)
    # Windows overlap, so one addition may cover one tap of all of them, or all taps of one.
    if geometry.taps <= math.prod(geometry.out_size):
        for tap in taps(geometry):
            view[tap] += share
    else:
        for position in np.ndindex(geometry.out_size):
            view[:, *position] += share[:, *position, *[None] * geometry.rank]
    return in_layout(result, geometry)
