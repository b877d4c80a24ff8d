"""The statistics of channels or rows of any length, and their gradient's sums, in one pass.

A group holds a part of a channel in registers, and sums about that part's own mean. The parts'
sums are then moved to the channel's mean, which rounds as little as two passes would.
"""

import operator

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.channels import View
from kernelry_fused.kernels.checks import wide_dtype
from kernelry_fused.portable.rows import group_sum, group_sums, threads_for

_ELEMENTS_A_THREAD = 16

# The rows of a table of statistics. The mean is FIRST + REST, for the reason in `first_along`, and
# FACTOR is the weight over the deviation. The last two are the gradient's.
FIRST, REST, VARIANCE, FACTOR, SHIFT, SLOPE = range(6)


def _sum_part(
    group: kp.Group,
    x: kp.Input,
    dy: kp.Input | None,
    parts: kp.Output,
    *,
    view: View,
    lanes: int,
    centres: bool,
) -> None:
    """A part's mean, less the channel's first element, and its sums about that mean."""
    (channel, part), count = group.ids, view.before * view.after
    start = part * (group.threads * _ELEMENTS_A_THREAD)
    places = []
    for step in range(0, _ELEMENTS_A_THREAD, lanes):
        element = start + step * group.threads + group.thread * lanes
        row, column = divmod(element, view.after)
        places.append(((row * view.groups + channel) * view.after + column, element < count))

    def load(source: kp.Input) -> list[kp.Value]:
        if lanes == 1:
            return [source.get(index, where=inside) for index, inside in places]
        return [each for index, inside in places for each in source.load4(index, where=inside)]

    def less(values: list[kp.Value], shift: kp.Value) -> list[kp.Value]:
        return [kp.where(places[n // lanes][1], v - shift, 0.0) for n, v in enumerate(values)]

    values, slopes, mean = load(x), None if dy is None else load(dy), kp.value(0.0)
    if centres:
        values = less(values, x[channel * view.after])
        held = kp.minimum(count - start, group.threads * _ELEMENTS_A_THREAD)
        mean = group_sums([values])[0] / held.astype(float)
        values = less(values, mean)
    terms = [[each * each for each in values]]
    if slopes is not None:
        terms += [slopes, [*map(operator.mul, slopes, values)]]
    results = mean, *group_sums(terms)
    with kp.when(group.thread == 0):
        for number, result in enumerate(results):
            parts[number, channel, part] = result


def _join_parts(
    group: kp.Group,
    x: kp.Input,
    parts: kp.Input,
    weight: kp.Input | None,
    table: kp.Output,
    *gradients: kp.Output,
    view: View,
    length: int,
    epsilon: float,
    centres: bool,
) -> None:
    """A channel's column of the table and, in the backward pass, its two gradients."""
    channel, count, share = group.id, view.before * view.after, 1 / (view.before * view.after)

    def held(part: kp.Value) -> kp.Value:
        return kp.minimum(count - part * length, length).astype(float)

    total = kp.var(0.0)
    for part in kp.range(group.thread, parts.shape[2], group.threads):
        total += parts[0, channel, part] * held(part)
    rest = group_sum(total) * share
    totals = [kp.var(0.0) for _ in range(3 if gradients else 1)]
    for part in kp.range(group.thread, parts.shape[2], group.threads):
        gap = parts[0, channel, part] - rest
        totals[0] += parts[1, channel, part] + gap * gap * held(part)
        if gradients:
            totals[1] += parts[2, channel, part]
            totals[2] += parts[3, channel, part] + gap * parts[2, channel, part]
    squares, *others = group_sums([each.get()] for each in totals)
    scale = kp.rsqrt(squares * share + epsilon)
    factor = scale if weight is None else scale * weight[channel]
    with kp.when(group.thread == 0):
        column = [x[channel * view.after] if centres else 0.0, rest, squares * share, factor]
        if gradients:
            dbias, dweight = others[0], others[1] * scale
            gradients[0][channel], gradients[1][channel] = dweight, dbias
            column += [dbias * share, dweight * scale * share]
        for row, result in enumerate(column):
            table[row, channel] = result


def statistics(
    plan: kp.Plan,
    view: View,
    x: kp.Array,
    dy: kp.Array | None,
    weight: kp.Array | None,
    *,
    centres: bool = True,
) -> tuple[kp.Array, ...]:
    """The table and, with `dy`, the gradients for the weight and the bias.

    Unless it `centres`, the mean counts as 0.
    """
    count, dtype, extra = view.before * view.after, wide_dtype(x.dtype), 0 if dy is None else 2
    threads = threads_for(plan, count * 4 // _ELEMENTS_A_THREAD)
    length = threads * _ELEMENTS_A_THREAD
    grid = view.groups, kp.ceil_div(count, length)
    parts = plan.group(
        _sum_part,
        kr.Meta((2 + extra, *grid), dtype),
        x,
        dy,
        groups=grid,
        threads=threads,
        view=view,
        lanes=1 if view.after % 4 else 4,
        centres=centres,
    )
    return plan.group(
        _join_parts,
        [kr.Meta((4 + extra, view.groups), dtype), *[kr.Meta((view.groups,), dtype)] * extra],
        x,
        parts,
        weight,
        groups=view.groups,
        threads=threads_for(plan, grid[1]),
        view=view,
        length=length,
        centres=centres,
        epsilon=kp.dynamic(plan.call.attrs["epsilon"]),
    )


def centred(i: kp.Value, x: kp.Input, table: kp.Input, view: View) -> tuple[kp.Value, kp.Value]:
    """An element less its channel's mean, and that channel."""
    channel = i // view.after % view.groups
    return x[i] - table[FIRST, channel] - table[REST, channel], channel
