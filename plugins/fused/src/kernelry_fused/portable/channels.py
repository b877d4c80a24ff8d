"""Batch norm in training mode with its channels first: one pass for all sums, one for the result.

A group holds a part of a channel in registers, and sums about that part's own mean. The parts'
sums are then moved to the channel's mean, which rounds as little as two passes would.
"""

import functools
import operator
from collections.abc import Iterable, Sequence

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.channels import BatchNormTraining, BatchNormTrainingGrad, View
from kernelry_fused.kernels.checks import wide_dtype
from kernelry_fused.portable.rows import group_sum, threads_for

_ELEMENTS_A_THREAD = 16
# With shorter runs of a channel, neighbouring threads would not read neighbouring elements.
_LEAST_RUN = 16

# The rows of a table of statistics, after `first_along`. The last two are only the gradient's.
_FIRST, _REST, _VARIANCE, _FACTOR, _SHIFT, _SLOPE = range(6)


def _has_runs(call: kr.KernelCall) -> bool | str:
    return call.facts.after >= _LEAST_RUN or "the composite reads across the channels"


def _sums(columns: Iterable[Sequence[kp.Value]]) -> tuple[kp.Value, ...]:
    """For each column of this thread's terms, the sum over the group."""
    own = tuple(functools.reduce(operator.add, column) for column in columns)
    return kp.group_reduce(own, lambda a, b: tuple(map(operator.add, a, b)))


def _sum_part(
    group: kp.Group, x: kp.Input, dy: kp.Input | None, parts: kp.Output, *, view: View, lanes: int
) -> None:
    """A part's mean, less the channel's first element, and its sums about that mean."""
    (channel, part), count = group.ids, view.before * view.after
    start, first = part * (group.threads * _ELEMENTS_A_THREAD), x[channel * view.after]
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

    values, slopes = less(load(x), first), None if dy is None else load(dy)
    held = kp.minimum(count - start, group.threads * _ELEMENTS_A_THREAD)
    mean = _sums([values])[0] / held.astype(float)
    values = less(values, mean)
    terms = [[each * each for each in values]]
    if slopes is not None:
        terms += [slopes, [*map(operator.mul, slopes, values)]]
    results = mean, *_sums(terms)
    with kp.when(group.thread == 0):
        for row, result in enumerate(results):
            parts[row, channel, part] = result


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
    squares, *others = _sums([each.get()] for each in totals)
    scale = kp.rsqrt(squares * share + epsilon)
    factor = scale if weight is None else scale * weight[channel]
    with kp.when(group.thread == 0):
        column = [x[channel * view.after], rest, squares * share, factor]
        if gradients:
            dbias, dweight = others[0], others[1] * scale
            gradients[0][channel], gradients[1][channel] = dweight, dbias
            column += [dbias * share, dweight * scale * share]
        for row, result in enumerate(column):
            table[row, channel] = result


def _statistics(
    plan: kp.Plan, view: View, x: kp.Array, dy: kp.Array | None, weight: kp.Array | None
) -> tuple[kp.Array, ...]:
    """The table and, with `dy`, the gradients for the weight and the bias."""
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
        epsilon=kp.dynamic(plan.call.attrs["epsilon"]),
    )


def _centred(i: kp.Value, x: kp.Input, table: kp.Input, view: View) -> tuple[kp.Value, kp.Value]:
    """An element less its channel's mean, and that channel."""
    channel = i // view.after % view.groups
    return x[i] - table[_FIRST, channel] - table[_REST, channel], channel


def _normalized(
    i: kp.Value, x: kp.Input, table: kp.Input, bias: kp.Input | None, *, view: View
) -> kp.Value:
    centred, channel = _centred(i, x, table, view)
    y = centred * table[_FACTOR, channel]
    return y if bias is None else y + bias[channel]


def _moments(i: kp.Value, table: kp.Input) -> tuple[kp.Value, kp.Value]:
    return table[_FIRST, i] + table[_REST, i], table[_VARIANCE, i]


def _of_input(i: kp.Value, dy: kp.Input, x: kp.Input, table: kp.Input, *, view: View) -> kp.Value:
    centred, channel = _centred(i, x, table, view)
    shift, slope, factor = (table[row, channel] for row in (_SHIFT, _SLOPE, _FACTOR))
    return (dy[i] - shift - centred * slope) * factor


@kp.plan(BatchNormTraining, supports=_has_runs)
def batch_norm(
    plan: kp.Plan, x: kp.Array, weight: kp.Array | None, bias: kp.Array | None, *, facts: View
) -> tuple[kp.Array, ...]:
    (table,) = _statistics(plan, facts, x, None, weight)
    moments = plan.map(_moments, plan.call.outputs[1:], table)
    return plan.map(_normalized, x.meta, x, table, bias, view=facts), *moments


@kp.plan(BatchNormTrainingGrad, supports=_has_runs)
def batch_norm_grad(
    plan: kp.Plan, dy: kp.Array, x: kp.Array, weight: kp.Array | None, *, facts: View
) -> tuple[kp.Array, ...]:
    table, *sums = _statistics(plan, facts, x, dy, weight)
    return plan.map(_of_input, x.meta, dy, x, table, view=facts), *sums
