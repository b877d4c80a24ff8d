"""Where CropAndResize, RotateWithOffset and Transform read each output pixel from.

The formulas take their functions from a namespace ``xp``, so that one text serves NumPy arrays,
tensors (which gives the gradients) and the traced values of a portable kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import kernelry as kr

__all__ = ["Sampler", "warp"]


@dataclass(frozen=True)
class Sampler:
    """Computes output pixels from their coordinates. All coordinates are floats.

    Attributes:
        xp: Has ``where``, ``floor``, ``ceil``, ``trunc`` and ``clip``.
        size: The input's height and width.
        row, column: The output pixels' coordinates.
        read: Returns the input at a whole row and column that lie within it.
    """

    xp: Any
    size: tuple[int, ...]
    row: Any
    column: Any
    read: Callable[[Any, Any], Any]

    def crop(self, box: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """Sample CropAndResize's box, a (top, left, bottom, right)."""
        xp, (top, left, bottom, right) = self.xp, box
        y = self._spread(self.row, top, bottom, self.size[0], attrs["crop_size"][0])
        x = self._spread(self.column, left, right, self.size[1], attrs["crop_size"][1])
        inside = self._contains(y, x)
        y, x = xp.where(inside, y, 0.0), xp.where(inside, x, 0.0)
        if attrs["method"] == "nearest":
            value = self.read(xp.floor(y + 0.5), xp.floor(x + 0.5))
        else:
            above, before = xp.floor(y), xp.floor(x)
            upper, lower = (
                _mix(self.read(row, before), self.read(row, xp.ceil(x)), x - before)
                for row in (above, xp.ceil(y))
            )
            value = _mix(upper, lower, y - above)
        return xp.where(inside, value, attrs["extrapolation_value"])

    def rotate(self, sine: float, cosine: float, center: Sequence[float], fill: Any) -> Any:
        """Sample RotateWithOffset, with ``fill`` beyond the image."""
        center_x, center_y = self.size[1] * center[0], self.size[0] * center[1]
        x, y = self.column - center_x, self.row - center_y
        return self._nearest(
            x * sine + y * cosine + center_y, x * cosine - y * sine + center_x, fill
        )

    def project(self, transform: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """Sample Transform under its eight coefficients."""
        xp, fill, (a, b, c, d, e, f, g, h) = self.xp, attrs["fill_value"], transform
        depth = g * self.column + h * self.row + 1.0
        at_infinity = depth == 0.0
        depth = xp.where(at_infinity, 1.0, depth)
        x = (a * self.column + b * self.row + c) / depth
        y = (d * self.column + e * self.row + f) / depth
        y = self._fold(y, self.size[0], attrs["fill_mode"])
        x = self._fold(x, self.size[1], attrs["fill_mode"])
        if attrs["interpolation"] == "nearest":
            value = self._nearest(y, x, fill)
        else:
            above, before = xp.floor(y), xp.floor(x)
            after, weight = before + 1.0, x - before
            upper, lower = (
                _mix(self._pixel(row, before, fill), self._pixel(row, after, fill), weight)
                for row in (above, above + 1.0)
            )
            value = _mix(upper, lower, y - above)
        return xp.where(at_infinity, fill, value)

    def _spread(self, position: Any, start: Any, end: Any, size: int, count: int) -> Any:
        """Place ``count`` positions evenly from ``start`` to ``end``, fractions of ``size``."""
        start, end = start * (size - 1), end * (size - 1)
        if count == 1:
            return (start + end) * 0.5
        # Rounding must not carry the last position past a box that ends on the image's edge.
        spread = start + (end - start) * position / (count - 1)
        return self.xp.where(position == count - 1, end, spread)

    def _fold(self, at: Any, size: int, mode: str) -> Any:
        """Bring a coordinate back into the image by TensorFlow's rule for the fill mode."""
        xp, last = self.xp, size - 1
        if mode == "constant":
            return at
        if mode == "reflect":
            at = xp.where(at < 0.0, -at - 1.0, at)
            at = at - xp.trunc(at / (2 * size)) * (2 * size)
            at = xp.where(at >= size, (2 * size - 1) - at, at)
        elif mode == "wrap" and last > 0:
            turns = xp.trunc(at / last)
            at = at - xp.where(at < 0.0, turns - 1.0, xp.where(at > last, turns, 0.0)) * size
        return xp.clip(at, 0.0, last * 1.0)

    def _contains(self, y: Any, x: Any) -> Any:
        return (y >= 0.0) & (y <= self.size[0] - 1) & (x >= 0.0) & (x <= self.size[1] - 1)

    def _pixel(self, y: Any, x: Any, fill: Any) -> Any:
        where, inside = self.xp.where, self._contains(y, x)
        return where(inside, self.read(where(inside, y, 0.0), where(inside, x, 0.0)), fill)

    def _nearest(self, y: Any, x: Any, fill: Any) -> Any:
        return self._pixel(self.xp.floor(y + 0.5), self.xp.floor(x + 0.5), fill)


def _mix(start: Any, end: Any, weight: Any) -> Any:
    return start + (end - start) * weight


def _widened(xp: Any, x: Any) -> Any:
    return xp.astype(x, xp.float32) if x.dtype.itemsize < 4 else x


def _array_sampler(xp: Any, call: kr.KernelCall, images: Any, image_of_output: Any) -> Sampler:
    """A sampler of whole outputs, over arrays that broadcast to [batch, height, width, 1]."""
    batch, height, width, channels = images.shape
    pixels = xp.reshape(_widened(xp, images), (batch * height * width, channels))
    first_row = xp.reshape(image_of_output, (-1, 1, 1, 1)) * height

    def read(y: Any, x: Any) -> Any:
        flat = (first_row + xp.astype(y, xp.int32)) * width + xp.astype(x, xp.int32)
        found = xp.take(pixels, xp.reshape(flat, (-1,)), axis=0)
        return xp.reshape(found, (*flat.shape[:3], channels))

    rows, columns = (xp.arange(size, dtype=pixels.dtype) for size in call.output.shape[1:3])
    row, column = xp.reshape(rows, (1, -1, 1, 1)), xp.reshape(columns, (1, 1, -1, 1))
    return Sampler(xp, (height, width), row, column, read)


def _columns(xp: Any, table: Any) -> Any:
    return xp.unstack(xp.reshape(_widened(xp, table), (-1, 1, 1, 1, table.shape[1])), axis=-1)


def _crop(xp: Any, call: kr.KernelCall, image: Any, boxes: Any, box_ind: Any) -> Any:
    known = (box_ind >= 0) & (box_ind < image.shape[0])
    sampler = _array_sampler(xp, call, image, xp.where(known, box_ind, 0))
    crops = sampler.crop(_columns(xp, boxes), call.attrs)
    return xp.where(xp.reshape(known, (-1, 1, 1, 1)), crops, 0.0)


def _rotate(xp: Any, call: kr.KernelCall, image: Any) -> Any:
    sampler = _array_sampler(xp, call, image, xp.arange(image.shape[0], dtype=xp.int32))
    fill = xp.asarray(call.attrs["fill_value"], dtype=sampler.row.dtype)
    sine, cosine = call.facts
    return sampler.rotate(sine, cosine, call.attrs["center"], fill)


def _project(xp: Any, call: kr.KernelCall, image: Any, transforms: Any) -> Any:
    sampler = _array_sampler(xp, call, image, xp.arange(image.shape[0], dtype=xp.int32))
    return sampler.project(_columns(xp, transforms), call.attrs)


_WARPS: Mapping[str, Callable[..., Any]] = {
    "CropAndResize": _crop,
    "RotateWithOffset": _rotate,
    "Transform": _project,
}


def warp(xp: Any, call: kr.KernelCall, image: Any, *others: Any) -> Any:
    """Compute a call of one of the three kernels in the array API namespace ``xp``."""
    shape, dtype = call.output
    if 0 in shape or image.size == 0:
        return xp.zeros(shape, dtype=dtype)
    return xp.astype(_WARPS[call.kernel](xp, call, image, *others), dtype, copy=False)
