"""Sliding windows as NumPy views, for the convolution and pooling kernels.

Everything here works with the channels last, whatever the call's layout.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import kernelry as kr
from kernelry_cpu.kernels.precision import Array, widen
from kernelry_cpu.kernels.slicing import with_margins

# Copies of windows are made this many elements at a time, which keeps them in the cache.
_BLOCK_ELEMENTS = 1 << 19


def channels_last(x: Array, geometry: kr.Geometry) -> Array:
    """Bring a tensor from the call's layout, widened."""
    return widen(x if geometry.channels_last else np.moveaxis(x, 1, -1))


def in_layout(x: Array, geometry: kr.Geometry) -> Array:
    """Return a result to the call's layout."""
    return x if geometry.channels_last else np.moveaxis(x, -1, 1)


def lowest(dtype: np.dtype[Any]) -> float:
    """The value that no other is below."""
    return np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf


def padded(x: Array, geometry: kr.Geometry, fill: float = 0) -> Array:
    """``x``, contiguous, with as much ``fill`` around it as the windows reach."""
    if not any(geometry.pad_before + geometry.pad_after):
        return np.ascontiguousarray(x)
    margins = zip(geometry.pad_before, geometry.pad_after, strict=True)
    return with_margins(x, [(0, 0), *margins, (0, 0)], fill)


def strided(x: Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """A view of a contiguous array. Unlike ``as_strided``, this is quick and checks its bounds."""
    if 0 in shape:
        return np.empty(shape, x.dtype)
    return np.ndarray(shape, x.dtype, x, 0, strides)


def windows(x: Array, geometry: kr.Geometry, fill: float = 0) -> Array:
    """View ``x``, padded with ``fill``, as [batch, *out_size, *window, channels]."""
    return _view(padded(x, geometry, fill), geometry)


def writable_windows(channels: int, geometry: kr.Geometry, dtype: Any) -> tuple[Array, Array]:
    """Return the windows of an input of zeros, to be added to one tap at a time, and the input."""
    extents = list(zip(geometry.pad_before, geometry.in_size, geometry.pad_after, strict=True))
    canvas = np.zeros((geometry.batch, *map(sum, extents), channels), dtype)
    interior = canvas[:, *(slice(before, before + size) for before, size, _ in extents)]
    return _view(canvas, geometry), interior


def _view(x: Array, geometry: kr.Geometry) -> Array:
    image, *spatial, channel = x.strides
    steps = map(operator.mul, spatial * 2, geometry.strides + geometry.dilations)
    shape = (len(x), *geometry.out_size, *geometry.window, x.shape[-1])
    return strided(x, shape, (image, *steps, channel))


def row_windows(x: Array, geometry: kr.Geometry) -> Array:
    """View padded images as [batch, height, out_width, window_width, channels]."""
    image, row, column, channel = x.strides
    shape = (*x.shape[:2], geometry.out_size[1], geometry.window[1], x.shape[3])
    steps = column * geometry.strides[1], column * geometry.dilations[1]
    return strided(x, shape, (image, row, *steps, channel))


def taps(geometry: kr.Geometry) -> Iterator[tuple[Any, ...]]:
    """Yield the index of each tap in an array that ends in [*window, channels]."""
    return ((..., *tap, slice(None)) for tap in np.ndindex(geometry.window))


def blocks(geometry: kr.Geometry) -> Iterator[tuple[slice, ...]]:
    """Cut [batch, *out_size] into contiguous pieces whose windows are small enough to copy."""
    shape = (geometry.batch, *geometry.out_size)
    axis, elements = len(shape) - 1, max(1, geometry.taps * geometry.in_channels)
    while axis and elements * shape[axis] <= _BLOCK_ELEMENTS:
        elements *= max(1, shape[axis])
        axis -= 1
    step = max(1, _BLOCK_ELEMENTS // elements)
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*(slice(at, at + 1) for at in outer), slice(start, start + step))


class Winners(NamedTuple):
    """Each window's maximum, its tap, and its flat index in the input: -1 if there is none."""

    values: Array
    taps: Array
    indices: Array


def winners(x: Array, geometry: kr.Geometry, heights: Array | None = None) -> Winners:
    """Find the first NaN, or else the first maximum, of ``x + heights`` in each window.

    ``x`` and the results are in the call's layout, and ``heights`` is [*window, channels].
    """
    x = channels_last(x, geometry)
    floor, count, channels = lowest(x.dtype), geometry.taps, geometry.in_channels
    pixels = np.arange(np.prod(geometry.in_size)).reshape(1, *geometry.in_size, 1)
    view = windows(x, geometry, floor)
    pixel_view = np.broadcast_to(windows(pixels, geometry, -1), (*view.shape[:-1], 1))
    shape = (geometry.batch, *geometry.out_size, channels)
    best, best_tap, best_pixel = (np.empty(shape, dtype) for dtype in (x.dtype, np.intp, np.intp))
    for block in blocks(geometry) if best.size else ():
        values = view[block].reshape(-1, count, channels)
        pixel = pixel_view[block].reshape(-1, count)
        real = pixel >= 0
        if heights is not None:
            values = np.where(real[..., None], values + heights.reshape(count, channels), floor)
        # Padding ties with real values of -inf, and must lose to them.
        maxima = values.max(axis=1)
        tap = np.where(maxima == floor, real.argmax(axis=1)[:, None], values.argmax(axis=1))
        found = maxima, tap, np.take_along_axis(pixel, tap, axis=1)
        for result, piece in zip((best, best_tap, best_pixel), found, strict=True):
            result[block] = piece.reshape(result[block].shape)

    image = np.arange(geometry.batch).reshape(-1, *[1] * (geometry.rank + 1))
    channel = np.arange(channels)
    if geometry.channels_last:
        indices = (image * pixels.size + best_pixel) * channels + channel
    else:
        indices = (image * channels + channel) * pixels.size + best_pixel
    missing = best_pixel < 0
    indices[missing] = best_tap[missing] = -1
    return Winners(*(in_layout(each, geometry) for each in (best, best_tap, indices)))


def scatter_sum(dy: Array, indices: Array, size: int) -> Array:
    """Add up ``dy`` at flat ``indices``, dropping those of -1."""
    return np.bincount(indices.ravel() + 1, widen(dy).ravel(), size + 1)[1:]
