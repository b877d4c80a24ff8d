"""Dense convolutions and their gradients as products with patches that are never stored."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.tuned.operands import Condition, Operand, Product, stored_matrix
from kernelry_portable.tuned.planning import plan_product


class _Spot(NamedTuple):
    """A pixel's or a tap's share of an element's flat index, and of its spatial coordinates."""

    offset: kp.Value
    coordinates: Sequence[kp.Value]


class _Images(NamedTuple):
    """The flat steps of a batch of images, in either layout."""

    image: int
    spatial: tuple[int, ...]
    channel: int

    @classmethod
    def of(cls, size: tuple[int, ...], channels: int, channels_last: bool) -> "_Images":
        pixel = channels if channels_last else 1
        spatial = tuple(math.prod(size[axis + 1 :]) * pixel for axis in range(len(size)))
        return cls(math.prod(size) * channels, spatial, 1 if channels_last else math.prod(size))

    def offset(self, coordinates: Sequence[kp.Value]) -> kp.Value:
        first, *rest = (at * step for at, step in zip(coordinates, self.spatial, strict=True))
        return sum(rest, first)


def _patches(geometry: kr.Geometry, *, pixels_are_outer: bool) -> Operand:
    """The input as a matrix of output pixels by taps and input channels."""
    images = _Images.of(geometry.in_size, geometry.in_channels, geometry.channels_last)
    padded = [
        before + after > 0
        for before, after in zip(geometry.pad_before, geometry.pad_after, strict=True)
    ]

    def pixel(number: kp.Value) -> _Spot:
        image, *position = kp.unravel(number, (geometry.batch, *geometry.out_size))
        corner = [
            at * stride - before
            for at, stride, before in zip(
                position, geometry.strides, geometry.pad_before, strict=True
            )
        ]
        return _Spot(image * images.image + images.offset(corner), corner)

    def tap(number: kp.Value) -> _Spot:
        reach, channel = _tap(geometry, number, geometry.in_channels)
        return _Spot(images.offset(reach) + channel * images.channel, reach)

    def locate(first: _Spot, second: _Spot) -> tuple[kp.Value, Condition]:
        present: Condition = True
        for axis, size in enumerate(geometry.in_size):
            if padded[axis]:
                at = first.coordinates[axis] + second.coordinates[axis]
                present = (at >= 0) & (at < size) & present
        return first.offset + second.offset, present

    outer, inner = (pixel, tap) if pixels_are_outer else (tap, pixel)
    return Operand(
        lambda _, number: outer(number),
        inner,
        inner_major=pixels_are_outer == geometry.channels_last,
        vectors=geometry.channels_last and geometry.in_channels % 4 == 0,
        locate=locate,
    )


def _gradient_patches(geometry: kr.Geometry) -> Operand:
    """The output's gradient as a matrix of input pixels by taps and output channels."""
    images = _Images.of(geometry.out_size, geometry.out_channels, geometry.channels_last)

    def pixel(_: kp.Value, number: kp.Value) -> _Spot:
        image, *position = kp.unravel(number, (geometry.batch, *geometry.in_size))
        return _Spot(image * images.image, list(map(operator.add, position, geometry.pad_before)))

    def tap(number: kp.Value) -> _Spot:
        reach, channel = _tap(geometry, number, geometry.out_channels)
        return _Spot(channel * images.channel, reach)

    def locate(pixel: _Spot, tap: _Spot) -> tuple[kp.Value, Condition]:
        present: Condition = True
        position = []
        for axis, (size, stride) in enumerate(
            zip(geometry.out_size, kp.static(geometry.strides), strict=True)
        ):
            distance = pixel.coordinates[axis] - tap.coordinates[axis]
            at = kp.maximum(distance, 0) // stride
            present = (at * stride == distance) & (at < size) & present
            position.append(at)
        return pixel.offset + tap.offset + images.offset(position), present

    last = geometry.channels_last
    return Operand(pixel, tap, last, last and geometry.out_channels % 4 == 0, locate)


def _tap(geometry: kr.Geometry, number: kp.Value, channels: int) -> tuple[list[kp.Value], kp.Value]:
    """How far a tap reaches along each axis, and its channel."""
    # The window is compiled in, since these divisions sit in the inner loop.
    *position, channel = kp.unravel(number, (*kp.static(geometry.window), channels))
    return list(map(operator.mul, position, geometry.dilations)), channel


def _channels_first(size: tuple[int, ...], channels: int) -> Callable[..., kp.Value]:
    """From a batch number (unused), a pixel and a channel to an index in channels-first images."""
    area = math.prod(size)
    return lambda _, pixel, channel: (pixel // area * channels + channel) * area + pixel % area


def forward_product(geometry: kr.Geometry, out: kr.Meta) -> Product:
    """Describe a convolution."""
    if geometry.in_channels == geometry.out_channels == 1:
        raise kr.Declined("a filter of one channel has no operand to reuse")
    inner, columns = geometry.taps * geometry.in_channels, geometry.out_channels
    return Product(
        1,
        geometry.batch * math.prod(geometry.out_size),
        inner,
        columns,
        _patches(geometry, pixels_are_outer=True),
        stored_matrix(columns, inner, inner_major=False),
        out,
        None if geometry.channels_last else _channels_first(geometry.out_size, columns),
    )


def _input_gradient_product(geometry: kr.Geometry, out: kr.Meta) -> Product:
    inputs, outputs = geometry.in_channels, geometry.out_channels
    filter = Operand(
        lambda _, channel: channel * outputs,
        lambda number: number // outputs * (inputs * outputs) + number % outputs,
        inner_major=True,
        vectors=outputs % 4 == 0,
    )
    return Product(
        1,
        geometry.batch * math.prod(geometry.in_size),
        geometry.taps * outputs,
        inputs,
        _gradient_patches(geometry),
        filter,
        out,
        None if geometry.channels_last else _channels_first(geometry.in_size, inputs),
    )


def _filter_gradient_product(geometry: kr.Geometry, out: kr.Meta) -> Product:
    pixels, columns = geometry.batch * math.prod(geometry.out_size), geometry.out_channels
    dy = stored_matrix(columns, pixels, inner_major=False)
    if not geometry.channels_last:
        area, place = math.prod(geometry.out_size), _channels_first(geometry.out_size, columns)
        dy = Operand(
            lambda _, channel: channel * area,
            lambda pixel: place(None, pixel, 0),
            inner_major=True,
            vectors=area % 4 == 0,
        )
    patches = _patches(geometry, pixels_are_outer=False)
    return Product(1, geometry.taps * geometry.in_channels, pixels, columns, patches, dy, out)


def _declare(name: str, describe: Callable[[kr.Geometry, kr.Meta], Product]) -> None:
    @kp.plan(name, override=True)
    def implicit_product(
        plan: kp.Plan, a: kp.Array, b: kp.Array, *, facts: kr.Geometry, out: kr.Meta
    ) -> kp.Array:
        return plan_product(plan, describe(facts, out), a, b)


_declare("Conv2D", forward_product)
_declare("Conv3D", forward_product)
_declare("Conv2DBackpropInput", _input_gradient_product)
_declare("Conv3DBackpropInputV2", _input_gradient_product)
_declare("Conv2DBackpropFilter", _filter_gradient_product)
_declare("Conv3DBackpropFilterV2", _filter_gradient_product)
