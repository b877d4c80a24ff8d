"""Combining values that share an id, with one result whatever the device's timing.

Floats are never added by atomics. The ids are sorted, so that each segment is a range of rows, and
a range is added up from the few rows at its ends and ready-made sums of the blocks between.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels.sorting import bisect

_THREADS = 256


def _is_small(count: int, outputs: int) -> bool:
    """Whether every output may as well look at all `count` ids, in one launch."""
    return count <= 8 or (count <= 256 and count * outputs <= 2**22)


def _find_starts(i: kp.Value, ids: kp.Input) -> kp.Value:
    return bisect(0, ids.size, ids.size, lambda middle: ids[middle] < i)


def _sort_ids(plan: kp.Plan, ids: kp.Array, size: int) -> tuple[kp.Array, kp.Array]:
    """The order that sorts `ids`, and where in it each id up to and including `size` starts."""
    from kernelry_portable.kernels.ordering import sort_rows

    ordered, order = sort_rows(plan, ids.reshape((1, ids.size)), ids.size)
    return order, plan.map(_find_starts, kr.Meta((size + 1,), kp.int32), ordered)


def _sum_matches(i: kp.Value, rows: kp.Input, ids: kp.Input) -> kp.Value:
    segment, column = divmod(i, rows.shape[1])
    total = kp.var(0, rows.value_dtype)
    for row in kp.range(ids.size):
        total += rows.get((row, column), where=ids[row] == segment)
    return total


def _sum_blocks(i: kp.Value, rows: kp.Input, order: kp.Input | None, *, block: int) -> kp.Value:
    number, column = divmod(i, rows.shape[1])
    total = kp.var(0, rows.value_dtype)
    for step in kp.range(block):
        row = number * block + step
        total += rows.get((row if order is None else order.get(row, -1), column))
    return total


def _sum_ranges(
    i: kp.Value, levels: list[kp.Input], order: kp.Input, starts: kp.Input, *, block: int
) -> kp.Value:
    segment, column = divmod(i, levels[0].shape[1])
    low, high = starts[segment], starts[segment + 1]
    total = kp.var(0, levels[0].value_dtype)
    for level in levels[:-1]:
        head_end = kp.minimum(low + -low % block, high)
        tail_start = kp.maximum(high - high % block, head_end)
        for row in kp.range(low, high - (tail_start - head_end), limit=2 * block):
            at = kp.where(row < head_end, row, row + (tail_start - head_end))
            total += level[order[at] if level is levels[0] else at, column]
        low, high = head_end // block, tail_start // block
    for row in kp.range(low, high, limit=block):
        total += levels[-1][row, column]
    return total


def sum_segments(plan: kp.Plan, rows: kp.Array, ids: kp.Array, size: int) -> kp.Array:
    """A matrix whose row `k`, below `size`, is the sum of the rows with the id `k`."""
    count, width = rows.shape
    result = kr.Meta((size, width), rows.dtype)
    if _is_small(count, result.size):
        return plan.map(_sum_matches, result, rows, ids)
    order, starts = _sort_ids(plan, ids, size)
    # Three levels of the cube root keep every loop short, whatever the count.
    block = kp.dynamic(math.ceil(count ** (1 / 3)) + 1)
    levels = [rows]
    for reorder in (order, None):
        sums = kr.Meta((kp.ceil_div(levels[-1].shape[0], block), width), rows.value_dtype)
        levels.append(plan.map(_sum_blocks, sums, levels[-1], reorder, block=block))
    return plan.map(_sum_ranges, result, levels, order, starts, block=block)


def _mark(group: kp.Group, ids: kp.Input, result: kp.Output, *, mark: Callable[..., Any]) -> None:
    position = group.id * group.threads + group.thread
    slot = ids.get(position, -1)
    with kp.when((slot >= 0) & (slot < result.size)):
        mark(result, slot, position)


def _tally(
    plan: kp.Plan,
    ids: kp.Array,
    size: int,
    unmarked: int,
    mark: Callable[[kp.Output, kp.Value, kp.Value], object],
    from_range: Callable[[kp.Value, kp.Input, kp.Input], kp.Value],
) -> kp.Array:
    """An int32 for each id: by an integer atomic, whose order can't show, or else by sorting."""
    meta = kr.Meta((size,), kp.int32)
    if ids.size == 0:
        return plan.full(meta, unmarked)
    if plan.has_groups:
        with contextlib.suppress(kr.Declined):
            marks, groups = plan.full(meta, unmarked), kp.ceil_div(ids.size, _THREADS)
            return plan.group(_mark, marks, ids, groups=groups, threads=_THREADS, mark=mark)
    return plan.map(from_range, meta, *_sort_ids(plan, ids, size))


def count_ids(plan: kp.Plan, ids: kp.Array, size: int) -> kp.Array:
    """How often each id below `size` occurs."""

    def length(i: kp.Value, order: kp.Input, starts: kp.Input) -> kp.Value:
        return starts[i + 1] - starts[i]

    return _tally(plan, ids, size, 0, lambda counts, slot, _: counts.atomic_add(slot, 1), length)


def last_occurrence(plan: kp.Plan, ids: kp.Array, size: int) -> kp.Array:
    """The last position of each id below `size`, or -1."""

    def last(i: kp.Value, order: kp.Input, starts: kp.Input) -> kp.Value:
        return order.get(starts[i + 1] - 1, -1, where=starts[i + 1] > starts[i])

    return _tally(plan, ids, size, -1, kp.Output.atomic_max, last)
