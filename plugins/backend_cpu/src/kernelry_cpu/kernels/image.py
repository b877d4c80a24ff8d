"""NumPy kernels: the image family."""

from functools import partial

import numpy as np

import kernelry as kr
from kernelry_cpu.kernels.precision import Array, widen
from kernelry_standard import warping


def _sources(resampling: kr.Resampling) -> tuple[Array, Array, Array]:
    """For each output position: the pixels before and after it, and the latter's weight."""
    last, denominator = resampling.in_size - 1, resampling.denominator
    numerators = np.arange(resampling.out_size, dtype=np.int64) * resampling.step + resampling.start
    before, remainder = np.divmod(np.clip(numerators, 0, last * denominator), denominator)
    return before, before + (remainder > 0), remainder / denominator


def _along(axis: int, weights: Array, like: Array) -> Array:
    return weights.astype(like.dtype).reshape(-1, *[1] * (like.ndim - 1 - axis))


def _collect(dy: Array, sources: Array, axis: int, size: int) -> Array:
    """The transpose of ``take(sources, axis)``, for sources that never decrease."""
    pixels, starts = np.unique(sources, return_index=True)
    result = np.zeros((*dy.shape[:axis], size, *dy.shape[axis + 1 :]), dy.dtype)
    result.swapaxes(0, axis)[pixels] = np.add.reduceat(dy, starts, axis).swapaxes(0, axis)
    return result


@kr.kernel("ResizeNearestNeighbor", "cpu")
def resize_nearest(call: kr.KernelCall, images: Array) -> Array:
    for axis, resampling in enumerate(call.facts, start=1):
        images = images.take(_sources(resampling)[0], axis)
    return images


@kr.kernel("ResizeNearestNeighborGrad", "cpu")
def resize_nearest_gradient(call: kr.KernelCall, images: Array, dy: Array) -> Array:
    for axis, resampling in enumerate(call.facts, start=1):
        dy = _collect(widen(dy), _sources(resampling)[0], axis, resampling.in_size)
    return dy


@kr.kernel("ResizeBilinear", "cpu")
def resize_bilinear(call: kr.KernelCall, images: Array) -> Array:
    images = widen(images)
    for axis in (2, 1):
        before, after, weights = _sources(call.facts[axis - 1])
        start, end = images.take(before, axis), images.take(after, axis)
        images = start + (end - start) * _along(axis, weights, images)
    return images


@kr.kernel("ResizeBilinearGrad", "cpu")
def resize_bilinear_gradient(call: kr.KernelCall, images: Array, dy: Array) -> Array:
    dy = widen(dy)
    for axis, resampling in enumerate(call.facts, start=1):
        before, after, weights = _sources(resampling)
        collect = partial(_collect, axis=axis, size=resampling.in_size)
        weights = _along(axis, weights, dy)
        # An output that lies on a pixel has no second one, and an infinity times 0 would be NaN.
        shares = np.where(weights > 0, dy * weights, 0)
        dy = collect(dy * (1 - weights), before) + collect(shares, after)
    return dy


@kr.kernel("FlipLeftRight", "cpu")
def flip_left_right(call: kr.KernelCall, image: Array) -> Array:
    return image[:, :, ::-1]


@kr.kernel("CropAndResize", "cpu")
@kr.kernel("RotateWithOffset", "cpu")
@kr.kernel("Transform", "cpu")
def warp(call: kr.KernelCall, image: Array, *others: Array) -> Array:
    result: Array = warping.warp(np, call, image, *others)
    return result
