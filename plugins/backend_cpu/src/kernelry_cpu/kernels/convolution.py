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
    padded,
    row_windows,
    scatter_sum,
    strided,
    taps,
    windows,
    winners,
    writable_windows,
)

# With a product for each output row, the filter must stay in the cache, and the rows be neither
# too short to be worth a call nor too long for the path that BLAS has for small matrices.
_SMALL_FILTER = 1 << 14
_SHORT_ROW = 8
_SMALL_PRODUCT = 1_100_000
_STRIP_ELEMENTS = 1 << 17
# From this many channels on, they alone make a long enough inner loop.
_MANY_CHANNELS = 1024
_MANY_STRIDED_CHANNELS = 128


def _matrix(x: Array, trailing_axes: int = 1) -> Array:
    rows = x.ndim - trailing_axes
    return x.reshape(math.prod(x.shape[:rows]), math.prod(x.shape[rows:]))


def _is_pointwise(geometry: kr.Geometry) -> bool:
    """Whether the windows are the input itself, so that BLAS can take them all at once."""
    return (
        geometry.taps == max(geometry.strides) == 1
        and geometry.in_size == geometry.out_size
        and not any(geometry.pad_before)
    )


def _suits_strips(geometry: kr.Geometry, weights: Array) -> bool:
    return (
        geometry.rank == 2
        and geometry.window[0] > geometry.strides[0]
        and geometry.dilations[0] == 1
        and 0 < weights.size <= _SMALL_FILTER
        and _SHORT_ROW <= geometry.out_size[1] <= _SMALL_PRODUCT // weights.size
    )


def _convolve_strips(x: Array, weights: Array, geometry: kr.Geometry, result: Array) -> None:
    """Copy upright strips one window wide, in which windows above each other share their rows."""
    strips = row_windows(padded(x, geometry), geometry).swapaxes(1, 2)
    step = max(1, _STRIP_ELEMENTS // math.prod(strips.shape[1:]))
    for start in range(0, geometry.batch, step):
        copied = strips[start : start + step].copy()
        image, column, row, _, element = copied.strides
        shape = (len(copied), *geometry.out_size, len(weights))
        view = strided(copied, shape, (image, row * geometry.strides[0], column, element))
        np.matmul(view, weights, out=result[start : start + step])


@kr.kernel("Conv2D", "cpu")
@kr.kernel("Conv3D", "cpu")
def convolve(call: kr.KernelCall, x: Array, filter: Array) -> Array:
    geometry: kr.Geometry = call.facts
    x, weights = channels_last(x, geometry), _matrix(widen(filter))
    result = np.empty((geometry.batch, *geometry.out_size, geometry.out_channels), x.dtype)
    if _is_pointwise(geometry):
        np.matmul(_matrix(x), weights, out=_matrix(result))
    elif _suits_strips(geometry, weights):
        _convolve_strips(x, weights, geometry, result)
    else:
        view = windows(x, geometry)
        for block in blocks(geometry):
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


def _depthwise_input(x: Array, geometry: kr.Geometry) -> Array:
    """The input with one channel for each of the output's."""
    x = channels_last(x, geometry)
    if geometry.out_channels == geometry.in_channels:
        return x
    return np.repeat(x, geometry.out_channels // geometry.in_channels, axis=-1)


@kr.kernel("DepthwiseConv2dNative", "cpu")
def depthwise(call: kr.KernelCall, x: Array, filter: Array) -> Array:
    geometry: kr.Geometry = call.facts
    x, channels = _depthwise_input(x, geometry), geometry.out_channels
    weights = widen(filter).reshape(*geometry.window, channels)
    if channels >= (_MANY_CHANNELS if geometry.strides[1] == 1 else _MANY_STRIDED_CHANNELS):
        return in_layout(np.einsum("nhwijc,ijc->nhwc", windows(x, geometry), weights), geometry)
    # With width and channels as one run of memory, einsum's inner loop is a whole row long.
    x = padded(x, geometry)
    if geometry.strides[1] == 1:
        image, row, column, _ = x.strides
        column *= geometry.dilations[1]
    else:
        x = row_windows(x, geometry).swapaxes(2, 3).copy()
        image, row, column, _, _ = x.strides
    height, width = geometry.out_size
    shape = (geometry.batch, height, *geometry.window, width * channels)
    steps = (image, row * geometry.strides[0], row * geometry.dilations[0], column, x.itemsize)
    weights = weights[:, :, None].repeat(width, axis=2).reshape(shape[2:])
    result = np.einsum("nhijr,ijr->nhr", strided(x, shape, steps), weights)
    return in_layout(result.reshape(geometry.batch, height, width, channels), geometry)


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
    view = windows(_depthwise_input(x, call.facts), call.facts)
    dy = channels_last(dy, call.facts)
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
