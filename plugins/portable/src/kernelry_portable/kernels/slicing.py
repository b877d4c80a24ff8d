"""Cutting a window out of a tensor, and putting one in."""

from collections.abc import Sequence
from typing import Any

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels.views import around, copy_view

_THREADS = 256


@kp.plan("Slice")
@kp.plan("StridedSlice")
def strided_slice(
    plan: kp.Plan, x: kp.Array, *, facts: tuple[range, ...], out: kr.Meta
) -> kp.Array:
    axes = list(zip(facts, x.strides, strict=True))
    first = sum(kept.start * stride for kept, stride in axes)
    strides = [kept.step * stride for kept, stride in axes]
    return copy_view(plan, x, out, [len(kept) for kept in facts], strides, first)


def _merge_places(shape: Sequence[int], places: Sequence[range]) -> list[tuple[int, int, int, int]]:
    """For the fewest axes that say the same, each one's size and (start, step, count) within it."""
    axes: list[tuple[int, int, int, int]] = []
    for size, kept in zip(shape, places, strict=True):
        if axes and kept == range(size) and axes[-1][2] == 1:
            outer, start, _, count = axes.pop()
            axes.append((outer * size, start * size, 1, count * size))
        else:
            axes.append((size, kept.start, kept.step if len(kept) > 1 else 1, len(kept)))
    return axes


def _embed(
    i: kp.Value, part: kp.Input, shape: Sequence[int], places: Sequence[range], rest: kp.Operand
) -> kp.Value:
    """Element `i` of a tensor that holds `part` at `places` along each axis, and `rest` around."""
    if part.size == 0:
        return kp.value(rest, part.dtype)
    axes = kp.dynamic(_merge_places(shape, places))
    coordinates = []
    for at, (_, start, step, _) in zip(kp.unravel(i, [a[0] for a in axes]), axes, strict=True):
        distance = at - start if step > 0 else start - at
        if abs(step) != 1:
            steps, between = divmod(distance, abs(step))
            distance = kp.where(between == 0, steps, -1)
        coordinates.append(distance)
    return part.reshape([count for *_, count in axes]).get(coordinates, rest)


@kp.kernel("StridedSliceUpdate")
def strided_slice_update(
    i: kp.Value, x: kp.Input, update: kp.Input, *, facts: tuple[range, ...]
) -> kp.Value:
    return _embed(i, update, x.shape, facts, x[i])


@kp.kernel("PadV2")
def pad(
    i: kp.Value, x: kp.Input, *, paddings: Any, constant_value: float, out: kr.Meta
) -> kp.Value:
    margins = zip(paddings, x.shape, strict=True)
    places = [range(before, before + size) for (before, _), size in margins]
    return _embed(i, x, out.shape, places, constant_value)


def _mirror(i: kp.Value, x: kp.Input, *, before: int, edge: int, out: kr.Meta) -> kp.Value:
    outer, at, inner = kp.unravel(i, out.shape)
    at, size = at - before, x.shape[1]
    mirrored = kp.where(at < 0, edge - 1 - at, kp.where(at < size, at, 2 * size - 1 - edge - at))
    return x[outer, mirrored, inner]


@kp.plan("MirrorPad")
def mirror_pad(plan: kp.Plan, x: kp.Array, *, paddings: Any, mode: str) -> kp.Array:
    shape, edge = list(x.shape), kp.dynamic(int(mode == "reflect"))
    for axis, (before, after) in enumerate(paddings):
        if before or after:
            x = x.reshape(around(shape, axis))
            shape[axis] += before + after
            x = plan.map(
                _mirror, kr.Meta(around(shape, axis), x.dtype), x, before=before, edge=edge
            )
    return x.reshape(shape)


@kp.kernel("DynamicSlice")
def dynamic_slice(
    i: kp.Value, x: kp.Input, start: kp.Input, *, axis: int, out: kr.Meta
) -> kp.Value:
    outer, at, inner = kp.unravel(i, around(out.shape, axis))
    return x.reshape(around(x.shape, axis)).get((outer, at + start[0], inner))


@kp.kernel("DynamicUpdateSlice")
def dynamic_update_slice(
    i: kp.Value, x: kp.Input, update: kp.Input, start: kp.Input, *, axis: int
) -> kp.Value:
    outer, at, inner = kp.unravel(i, around(x.shape, axis))
    return update.reshape(around(update.shape, axis)).get((outer, at - start[0], inner), x[i])


def _write_window(group: kp.Group, update: kp.Input, start: kp.Input, x: kp.Output) -> None:
    i = group.id * group.threads + group.thread
    outer, at, inner = kp.unravel(i, update.shape)
    at = at + start[0]
    with kp.when((i < update.size) & (at >= 0) & (at < x.shape[1])):
        x[outer, at, inner] = update[i]


@kp.plan("DynamicUpdateSlice", override=True)
def dynamic_update_slice_in_place(
    plan: kp.Plan, x: kp.Array, update: kp.Array, start: kp.Array, *, axis: int
) -> kp.Array:
    if update.size == 0:
        return x
    x, update = (each.reshape(around(each.shape, axis)) for each in (x, update))
    groups = kp.ceil_div(update.size, _THREADS)
    return plan.group(_write_window, x, update, start, groups=groups, threads=_THREADS)
