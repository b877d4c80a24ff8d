"""NumPy kernels: the convolution family.

A dense convolution is a matrix product of the filter with the input's windows, which are copied
out a block at a time.
"""

import math
from collections.abc import Callable

import numpy as np

import kernelry as kr
from kernelry_cpu.kernels.epilogue import apply_epilogue
from kernelry_cpu.kernels.precision import Array, widen
from kernelry_cpu.kernels.windows import (
    blocks,
    channels_last,
    in_layout,
    scatter_sum,
    taps,
    windows,
    winners,
    writable_windows,
)


def _matrix(x: Array, trailing_axes: int = 1) -> Array:
    rows = x.ndim - trailing_axes
    return x.reshape(math.prod(x.shape[:rows]), math.prod(x.shape[rows:]))


@kr.kernel("Conv2D", "cpu")
@kr.kernel("Conv3D", "cpu")
def convolve(call: kr.KernelCall, x: Array, filter: Array) -> Array:
    geometry: kr.Geometry = call.facts
    view, weights = windows(channels_last(x, geometry), geometry), _matrix(widen(filter))
    result = np.empty((geometry.batch, *geometry.out_size, geometry.out_channels), view.dtype)
    # A pointwise convolution's windows are the input itself, so BLAS can take them all at once.
    for block in [()] if view.flags.c_contiguous else blocks(geometry):
        np.matmul(_matrix(view[block], geometry.rank + 1), weights, out=_matrix(result[block]))
    return in_layout(result, geometry)


@kr.kernel("Conv2DBackpropInput", "cpu")
@kr.kernel("Conv3DBackpropInputV2", "cpu")
def backprop_input(call: kr.KernelCall, dy: Array, filter: Array) -> Array:
    geometry: kr.Geometry = call.facts
    dy, weights = channels_last(dy, geometry), _matrix(widen(filter))
    view, result = writable_windows(geometry.in_channels, geometry, dy.dtype)
    for block in blocks(geometry):
        target = view[block]
        shares = (_matrix(dy[block]) @ weights.T).reshape(target.shape)
        for tap in taps(geometry):
            target[tap] += shares[tap]
    return in_layout(result, geometry)


@kr.kernel("Conv2DBackpropFilter", "cpu")
@kr.kernel("Conv3DBackpropFilterV2", "cpu")
def backprop_filter(call: kr.KernelCall, x: Array, dy: Array) -> Array:
    geometry: kr.Geometry = call.facts
    view, dy = windows(channels_last(x, geometry), geometry), channels_last(dy, geometry)
    result = np.zeros((geometry.taps * geometry.in_channels, geometry.out_channels), dy.dtype)
    for block in blocks(geometry):
        result += _matrix(view[block], geometry.rank + 1).T @ _matrix(dy[block])
    return result


def _depthwise_windows(x: Array, geometry: kr.Geometry) -> Array:
    """The input's windows with one channel for each of the output's."""
    x = channels_last(x, geometry)
    if geometry.out_channels != geometry.in_channels:
        x = np.repeat(x, geometry.out_channels // geometry.in_channels, axis=-1)
    return windows(np.ascontiguousarray(x), geometry)


@kr.kernel("DepthwiseConv2dNative", "cpu")
def depthwise(call: kr.KernelCall, x: Array, filter: Array) -> Array:
    geometry: kr.Geometry = call.facts
    view = _depthwise_windows(x, geometry)
    weights = widen(filter).reshape(*geometry.window, geometry.out_channels)
    if geometry.strides[1] != 1:
        return in_layout(np.einsum("nhwijc,ijc->nhwc", view, weights), geometry)
    # Width and channels are one run of memory, which makes einsum's inner loop a whole row long.
    weights = np.tile(weights, geometry.out_size[1])
    rows = np.moveaxis(view, 2, 4).reshape(*view.shape[:2], *weights.shape)
    result = np.einsum("nhijr,ijr->nhr", rows, weights)
    return in_layout(result.reshape(*view.shape[:3], geometry.out_channels), geometry)


@kr.kernel("DepthwiseConv2dNativeBackpropInput", "cpu")
def depthwise_backprop_input(call: kr.KernelCall, dy: Array, filter: Array) -> Array:
    geometry: kr.Geometry = call.facts
    dy = channels_last(dy, geometry)
    weights = widen(filter).reshape(*geometry.window, geometry.out_channels)
    view, result = writable_windows(geometry.out_channels, geometry, dy.dtype)
    for tap in taps(geometry):
        view[tap] += dy * weights[tap]
    if geometry.out_channels != geometry.in_channels:
        result = result.reshape(*result.shape[:-1], *filter.shape[2:]).sum(axis=-1)
    return in_layout(result, geometry)


@kr.kernel("DepthwiseConv2dNativeBackpropFilter", "cpu")
def depthwise_backprop_filter(call: kr.KernelCall, x: Array, dy: Array) -> Array:
    view, dy = _depthwise_windows(x, call.facts), channels_last(dy, call.facts)
    # einsum adds one term after another, so it is given one image at a time, for accuracy.
    result = np.zeros(view.shape[3:], np.float64)
    for image, image_dy in zip(view, dy, strict=True):
        result += np.einsum("hwijc,hwc->ijc", image, image_dy)
    return result


def _register_fused(name: str, convolution: Callable[[kr.KernelCall, Array, Array], Array]) -> None:
    @kr.kernel(name, "cpu")
    def fused(call: kr.KernelCall, x: Array, filter: Array, *tail: Array | None) -> Array:
        bias, slopes = (
            None if each is None else each.reshape(call.facts.channel_shape(each.shape))
            for each in tail
        )
        return apply_epilogue(call, convolution(call, x, filter), bias, slopes)


_register_fused("FusedConv2D", convolve)
_register_fused("FusedDepthwiseConv2D", depthwise)


@kr.kernel("Dilation2D", "cpu")
def dilation(call: kr.KernelCall, x: Array, filter: Array) -> Array:
    return winners(x, call.facts, widen(filter)).values


@kr.kernel("Dilation2DArgmax", "cpu")
def dilation_argmax(call: kr.KernelCall, x: Array, filter: Array) -> tuple[Array, Array]:
    geometry: kr.Geometry = call.facts
    _, tap, indices = winners(x, geometry, widen(filter))
    channel = np.arange(geometry.in_channels)
    channel = channel.reshape(geometry.channel_shape(channel.shape))
    return indices, np.where(tap < 0, -1, tap * geometry.in_channels + channel)


@kr.kernel("Dilation2DBackpropInput", "cpu")
def dilation_backprop_input(call: kr.KernelCall, x: Array, filter: Array, dy: Array) -> Array:
    return scatter_sum(dy, dilation_argmax(call, x, filter)[0], x.size)


@kr.kernel("Dilation2DBackpropFilter", "cpu")
def dilation_backprop_filter(call: kr.KernelCall, x: Array, filter: Array, dy: Array) -> Array:
    return scatter_sum(dy, dilation_argmax(call, x, filter)[1], filter.size)
