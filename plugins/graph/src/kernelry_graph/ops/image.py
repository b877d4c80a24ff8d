"""Resizing, cropping, warping and colour."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

import kernelry as kr
from kernelry import Tensor
from kernelry_graph import limits
from kernelry_graph.attributes import Array
from kernelry_graph.ops.base import integers, ops, require, run

Interpolation: TypeAlias = Literal["NEAREST", "BILINEAR"]
FillMode: TypeAlias = Literal["CONSTANT", "REFLECT", "WRAP", "NEAREST"]

_CUBIC_STEPS = 1024  # TensorFlow looks the weights up in a table this fine.


def _floats(images: Tensor) -> Tensor:
    return kr.astype(images, kr.float32)


def _scale(old: int, new: int, align_corners: bool) -> np.float32:
    corner = int(align_corners and new > 1)
    return np.float32(old - corner) / np.float32(new - corner)


def _new_sizes(images: Tensor, size: Array) -> list[tuple[int, int, int]]:
    """Each spatial axis with its old and its new size."""
    require(
        images.ndim == 4 and all(images.shape[1:3]),
        f"expected images of 4 axes, got {images.shape}",
    )
    require(size.shape == (2,) and size.min() > 0, f"expected a height and a width, got {size}")
    limits.checked_size(integers(size), 1)
    return list(zip((1, 2), images.shape[1:3], integers(size), strict=True))


def _nearest_sources(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    """In float32, whose rounding decides which pixel TensorFlow takes at an exact boundary."""
    centres = np.arange(new, dtype=np.float32) + np.float32(0.5 * half_pixel_centers)
    places = (centres * _scale(old, new, align_corners)).astype(np.float64)
    return np.minimum(np.floor(places + 0.5 * align_corners), old - 1).astype(np.int32)


@ops.register("ResizeNearestNeighbor", "T, const int32 -> T")
def resize_nearest(
    images: Tensor, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    require(not (align_corners and half_pixel_centers), "align_corners excludes half_pixel_centers")
    for axis, old, new in _new_sizes(images, size):
        sources = _nearest_sources(old, new, align_corners, half_pixel_centers)
        images = kr.gather(images, kr.asarray(sources), axis=axis)
    return images


@ops.register("ResizeNearestNeighborGrad", "T, const int32 -> T")
def resize_nearest_gradient(
    dy: Tensor, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    for axis, new, old in _new_sizes(dy, size):
        sources = kr.asarray(_nearest_sources(old, new, align_corners, half_pixel_centers))
        dy = kr.moveaxis(kr.segment_sum(kr.moveaxis(dy, axis, 0), sources, old), 0, axis)
    return dy


@ops.register("ResizeBilinear", "T, const int32 -> float32")
def resize_bilinear(
    images: Tensor, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    flags = {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
    return run("ResizeBilinear", _floats(images), size=integers(size), **flags)


@ops.register("ResizeBilinearGrad", "float32, T -> T")
def resize_bilinear_gradient(
    dy: Tensor, images: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    flags = {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
    return run("ResizeBilinearGrad", images, dy, size=dy.shape[1:3], **flags)


def _resample(
    images: Tensor, size: Array, taps: Callable[[int, int], tuple[Array, Array]]
) -> Tensor:
    """Resize an axis at a time; `taps` gives each new pixel's sources and their weights."""
    images = _floats(images)
    for axis, old, new in _new_sizes(images, size):
        sources, weights = taps(old, new)
        picked = kr.gather(
            images, kr.asarray(np.clip(sources, 0, old - 1).astype(np.int32)), axis=axis
        )
        spread = weights.astype(np.float32).reshape(*weights.shape, *[1] * (3 - axis))
        images = kr.sum(picked * kr.asarray(spread), axis=axis + 1)
    return images


@ops.register("ResizeBicubic", "T, const int32 -> float32")
def resize_bicubic(
    images: Tensor, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    half, sharpness = np.float32(0.5 * half_pixel_centers), -0.5 if half_pixel_centers else -0.75

    def taps(old: int, new: int) -> tuple[Array, Array]:
        places = (np.arange(new, dtype=np.float32) + half) * _scale(old, new, align_corners) - half
        floors, offsets = np.floor(places)[:, None], np.arange(-1, 3)
        gap = np.abs(np.rint((places[:, None] - floors) * _CUBIC_STEPS) / _CUBIC_STEPS - offsets)
        near = ((sharpness + 2) * gap - (sharpness + 3)) * gap**2 + 1
        weights = np.where(gap <= 1, near, sharpness * (((gap - 5) * gap + 8) * gap - 4))
        sources = floors + offsets
        if half_pixel_centers:  # Pixels outside the image then get no weight.
            weights *= (sources >= 0) & (sources < old)
            weights /= weights.sum(axis=1, keepdims=True)
        return sources, weights

    return _resample(images, size, taps)


@ops.register("ResizeArea", "T, const int32 -> float32")
def resize_area(images: Tensor, size: Array, *, align_corners: bool = False) -> Tensor:
    def taps(old: int, new: int) -> tuple[Array, Array]:
        scale = float(_scale(old, new, align_corners))
        starts = np.arange(new)[:, None] * scale
        sources = np.floor(starts) + np.arange(int(np.ceil(scale)) + 1)
        covered = np.minimum(sources + 1, starts + scale) - np.maximum(sources, starts)
        return sources, np.maximum(covered, 0) / scale

    return _resample(images, size, taps)


@ops.register("CropAndResize", "T, float32, int32, const int32 -> float32")
def crop_and_resize(
    images: Tensor,
    boxes: Tensor,
    owners: Tensor,
    size: Array,
    *,
    method: Literal["bilinear", "nearest"] = "bilinear",
    extrapolation_value: float = 0.0,
) -> Tensor:
    attrs = {"method": method, "extrapolation_value": extrapolation_value}
    return run("CropAndResize", _floats(images), boxes, owners, crop_size=integers(size), **attrs)


@ops.register("ImageProjectiveTransformV2", "dtype, float32, const int32 -> dtype")
@ops.register("ImageProjectiveTransformV3", "dtype, float32, const int32, const float32 -> dtype")
def warp(
    images: Tensor,
    transforms: Tensor,
    size: Array,
    fill_value: Array | None = None,
    *,
    interpolation: Interpolation,
    fill_mode: FillMode = "CONSTANT",
) -> Tensor:
    return run(
        "Transform",
        images,
        transforms,
        interpolation=interpolation.lower(),
        fill_mode=fill_mode.lower(),
        fill_value=0.0 if fill_value is None else fill_value.item(),
        output_shape=integers(size),
    )


@ops.register("AdjustContrastv2", "T, float32 -> T")
def adjust_contrast(images: Tensor, factor: Tensor) -> Tensor:
    mean = kr.mean(images, axis=(-3, -2), keepdims=True)
    return (images - mean) * factor + mean


@ops.register("RGBToHSV", "T -> T")
def to_hsv(images: Tensor) -> Tensor:
    red, green, blue = kr.unstack(images, axis=-1)
    value = kr.max(images, axis=-1)
    chroma = value - kr.min(images, axis=-1)
    sixths = kr.where(green == value, (blue - red) / chroma + 2, (red - green) / chroma + 4)
    hue = kr.where(chroma > 0, kr.where(red == value, (green - blue) / chroma, sixths) / 6, 0)
    saturation = kr.where(value > 0, chroma / value, 0)
    return kr.stack([kr.where(hue < 0, hue + 1, hue), saturation, value], axis=-1)


@ops.register("HSVToRGB", "T -> T")
def to_rgb(images: Tensor) -> Tensor:
    hue, saturation, value = kr.unstack(images, axis=-1)
    ramps = (kr.abs(6 * hue - 3) - 1, 2 - kr.abs(6 * hue - 2), 2 - kr.abs(6 * hue - 4))
    colours = [(1 - saturation + saturation * kr.clip(ramp, 0, 1)) * value for ramp in ramps]
    return kr.stack(colours, axis=-1)


@ops.register("AdjustHue", "T, float32 -> T")
def adjust_hue(images: Tensor, turn: Tensor) -> Tensor:
    hue, saturation, value = kr.unstack(to_hsv(images), axis=-1)
    return to_rgb(kr.stack([(hue + turn) % 1, saturation, value], axis=-1))


@ops.register("AdjustSaturation", "T, float32 -> T")
def adjust_saturation(images: Tensor, factor: Tensor) -> Tensor:
    hue, saturation, value = kr.unstack(to_hsv(images), axis=-1)
    return to_rgb(kr.stack([hue, kr.clip(saturation * factor, 0, 1), value], axis=-1))
