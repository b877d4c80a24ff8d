"""Sliding windows as NumPy views, for the convolution and pooling kernels.

Everything here works with the channels last, whatever the call's layout.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

import kernelry as kr
from kernelry_cpu.kernels.precision import Array, widen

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


def windows(x: Array, geometry: kr.Geometry, fill: float = 0) -> Array:
    """View ``x``, padded with ``fill``, as [batch, *out_size, *window, channels]."""
    if not any(geometry.pad_before + geometry.pad_after):
        return _view(x, geometry)
    padded, interior = _canvas(len(x), x.shape[-1], geometry, x.dtype, fill)
    interior[...] = x
    return _view(padded, geometry)


def writable_windows(channels: int, geometry: kr.Geometry, dtype: Any) -> tuple[Array, Array]:
    """Return the windows of an input of zeros, to be added to one tap at a time, and the input."""
    padded, interior = _canvas(geometry.batch, channels, geometry, dtype, 0)
    return _view(padded, geometry), interior


def _canvas(
    batch: int, channels: int, geometry: kr.Geometry, dtype: Any, fill: float
) -> tuple[Array, Array]:
    extents = list(zip(geometry.pad_before, geometry.in_size, geometry.pad_after, strict=True))
    padded = np.full((batch, *map(sum, extents), channels), fill, dtype)
    return padded, padded[:, *(slice(before, before + size) for before, size, _ in extents)]


def _view(padded: Array, geometry: kr.Geometry) -> Array:
    image, *spatial, channel = padded.strides
    steps = zip(spatial * 2, geometry.strides + geometry.dilations, strict=True)
    shape = (len(padded), *geometry.out_size, *geometry.window, padded.shape[-1])
    return as_strided(padded, shape, (image, *(size * step for size, step in steps), channel))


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
