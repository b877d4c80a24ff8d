"""Walking a ``Geometry`` on the device: from an output to its taps, and back."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels.reducers import MAXIMUM

# Nested loops need no division, but only a flat one can be split to fit the drivers' loop budget.
_MOST_NESTED_TRIPS = 4096
# These are worth a program of their own, whose loops the driver can unroll.
_COMMON_WINDOWS = ((1, 1), (2, 2), (3, 3))
# So few windows over a pixel need no loop, and without one a thread takes four pixels at once.
_MOST_UNROLLED_READERS = 4


class Place(NamedTuple):
    """An element of a windowed kernel's input or output, whatever the layout."""

    image: kp.Operand
    position: Sequence[kp.Operand]
    channel: kp.Operand

    def coordinates(self, geometry: kr.Geometry) -> tuple[kp.Operand, ...]:
        """Its coordinates in the call's layout."""
        if geometry.channels_last:
            return (self.image, *self.position, self.channel)
        return (self.image, self.channel, *self.position)


class Tap(NamedTuple):
    """A flat position in the window, where it falls, and whether that is inside the tensor."""

    number: kp.Value
    position: Sequence[kp.Value]
    inside: kp.Value

    def read(
        self, x: kp.Input, place: Place, geometry: kr.Geometry, default: float = 0
    ) -> kp.Value:
        """Read ``x`` here, in the image and channel of ``place``."""
        moved = place._replace(position=self.position)
        return x.get(moved.coordinates(geometry), default, where=self.inside)


def locate(i: kp.Value, shape: Sequence[int], geometry: kr.Geometry) -> Place:
    """Return the place of a flat index in a tensor of the call's layout."""
    image, *others = kp.unravel(i, shape)
    if geometry.channels_last:
        return Place(image, others[:-1], others[-1])
    return Place(image, others[1:], others[0])


def _within(position: Sequence[kp.Value], sizes: Sequence[int]) -> kp.Value:
    inside = kp.value(True)
    for at, size in zip(position, sizes, strict=True):
        inside &= (at >= 0) & (at < size)
    return inside


def input_tap(
    geometry: kr.Geometry, position: Sequence[kp.Operand], tap: Sequence[kp.Operand]
) -> Tap:
    """Return where one tap of the window at an output position falls on the input."""
    source = [
        kp.value(at * stride + k * dilation - before)
        for at, k, (_, _, _, stride, dilation, before) in zip(
            position, tap, geometry.axes, strict=True
        )
    ]
    return Tap(kp.ravel(tap, geometry.window), source, _within(source, geometry.in_size))


def _nested(sizes: Sequence[int]) -> Iterator[tuple[kp.Value, ...]]:
    if not sizes:
        yield ()
        return
    for first in kp.range(sizes[0]):
        for others in _nested(sizes[1:]):
            yield (first, *others)


def _grid(
    sizes: tuple[int, ...], depth: int
) -> Iterator[tuple[Sequence[kp.Value], Iterator[kp.Operand]]]:
    """Loop over the coordinates in ``sizes``, each with an inner loop over ``range(depth)``."""
    if math.prod(sizes[1:]) * depth > _MOST_NESTED_TRIPS:
        for step in kp.range(math.prod(sizes) * depth):
            *coordinates, level = kp.unravel(step, (*sizes, depth))
            yield coordinates, iter([level])
    else:
        for nested in _nested(kp.static(sizes) if sizes in _COMMON_WINDOWS else sizes):
            yield nested, iter([0]) if depth == 1 else kp.range(depth)


def taps(
    geometry: kr.Geometry, position: Sequence[kp.Operand], depth: int = 1
) -> Iterator[tuple[Tap, Iterator[kp.Operand]]]:
    """Loop over the window at an output position, each tap with a loop over ``range(depth)``."""
    for tap, levels in _grid(geometry.window, depth):
        yield input_tap(geometry, position, tap), levels


def readers(
    geometry: kr.Geometry, position: Sequence[kp.Operand], depth: int = 1
) -> Iterator[tuple[Tap, Iterator[kp.Operand]]]:
    """Like ``taps``, but over the output positions whose windows may cover an input position."""
    # Without dilation those windows are neighbours, often far fewer than the taps.
    by_window = max(geometry.dilations) == 1
    counts = tuple(
        min(kp.ceil_div(window, stride), out_size) if by_window else window
        for _, out_size, window, stride, _, _ in geometry.axes
    )
    grid: Iterator[tuple[Sequence[kp.Operand], Iterator[kp.Operand]]] = _grid(counts, depth)
    if depth == 1 and 0 < math.prod(counts) <= _MOST_UNROLLED_READERS:
        grid = ((steps, iter([0])) for steps in itertools.product(*map(range, counts)))
    for steps, levels in grid:
        tap, target, hits = [], [], kp.value(True)
        for at, step, axis in zip(position, steps, geometry.axes, strict=True):
            _, out_size, window, stride, dilation, before = axis
            padded = kp.value(at + before)
            if by_window:
                reader = kp.minimum(padded // stride, out_size - 1) - step
                k = padded - reader * stride
                hits &= k < window
            else:
                k, start = kp.value(step), padded - step * dilation
                reader = kp.maximum(start, 0) // stride
                hits &= reader * stride == start
            tap.append(k)
            target.append(reader)
        inside = hits & _within(target, geometry.out_size)
        yield Tap(kp.ravel(tap, geometry.window), target, inside), levels


class Winner(NamedTuple):
    """A window's maximum, and its flat index in the input and in the heights: -1 if none."""

    value: kp.Value
    in_input: kp.Value
    in_heights: kp.Value


def winner(
    i: kp.Value,
    x: kp.Input,
    heights: kp.Input | None,
    geometry: kr.Geometry,
    propagate_nan: bool = True,
) -> Winner:
    """Find the first NaN, or else the first maximum, of ``x + heights`` in window ``i``."""
    place = locate(i, geometry.output_shape, geometry)
    best = kp.var(MAXIMUM.identity(x.dtype), x.value_dtype)
    in_input, in_heights = kp.var(-1), kp.var(-1)
    for tap, _ in taps(geometry, place.position):
        value = tap.read(x, place, geometry)
        height_index = tap.number * geometry.in_channels + place.channel
        if value.is_float and not propagate_nan:
            value = kp.where(kp.isnan(value), -math.inf, value)
        if heights is not None:
            value += heights[height_index]
        wins = (in_input < 0) | (value > best)
        if value.is_float:
            wins |= kp.isnan(value) & ~kp.isnan(best)
        wins &= tap.inside
        source = kp.ravel(place._replace(position=tap.position).coordinates(geometry), x.shape)
        for variable, new in ((best, value), (in_input, source), (in_heights, height_index)):
            variable.set(kp.where(wins, new, variable))
    return Winner(best.get(), in_input.get(), in_heights.get())


def route_to_winners(
    i: kp.Value, dy: kp.Input, winners: kp.Input, *, geometry: kr.Geometry
) -> kp.Value:
    """Sum ``dy`` over the windows that input element ``i`` won."""
    place = locate(i, geometry.input_shape, geometry)
    total = kp.var(0.0)
    for tap, _ in readers(geometry, place.position):
        won = tap.read(winners, place, geometry, -1) == i
        # Reading only what was won would make each load wait for the one before.
        total += kp.where(won, tap.read(dy, place, geometry), 0.0)
    return total
