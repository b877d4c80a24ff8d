"""Attention of single queries to a long cache, as when generating.

The keys that a query sees are shared out among several groups, and a second launch merges their
averages. A group reads its keys once for all the heads that share them.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.attention import AttentionFacts
from kernelry_fused.portable.heads import Head, offset_of
from kernelry_fused.portable.rows import LOWEST

# Four threads take a key, so that between them they load whole sectors of memory.
_LANES = 4
_MOST_HEADS, _MOST_SPLITS = 8, 32
# Heads of under 64 columns make more teams, whose sums would take long to compile.
_MOST_UNROLLED_TEAMS = 16


class Split(NamedTuple):
    """The most groups for a query, the heads of a group, and the keys that it takes a trip."""

    parts: int
    heads: int
    run: int

    def stretch(self, head: Head, query: kp.Value) -> tuple[kp.Value, kp.Value, kp.Value]:
        """The range of keys that a query sees, and how many of them go to a group."""
        low, high = head.keys_seen(query, 1)
        trips = (kp.maximum(high - low, 1) + (self.parts * self.run - 1)) // (self.parts * self.run)
        return low, high, trips * self.run


def _attend(
    group: kp.Group,
    q: kp.Input,
    cache: kp.Input,
    slots: kp.Input,
    positions: kp.Input,
    averages: kp.Output,
    log_sum_exp: kp.Output,
    *,
    facts: AttentionFacts,
    split: Split,
) -> None:
    """Writes the average of one stretch of values for each of the group's heads, if it has one."""
    part, row, bundle = group.ids
    (batch, query), first = divmod(row, facts.length), bundle * split.heads
    slot = kp.clip(slots[batch], 0, cache.shape[0] - 1)
    head = Head(facts, batch, first, offset=offset_of(positions, batch, facts), slot=slot)
    _, k, v = head.operands([q, cache])
    low, high, share = split.stretch(head, query)
    start, stop = low + part * share, kp.minimum(low + (part + 1) * share, high)
    heads, size, quads = range(split.heads), k.size, k.size // 4

    queries = kp.shared((split.heads * size,))
    for earlier in range(0, split.heads * size, group.threads):
        at = earlier + group.thread
        with kp.when((at < queries.size) & (start < stop)):
            queries[at] = q[(row * facts.heads + first) * size + at] * facts.scale
    kp.barrier(shared_only=True)

    # For the scores a thread has a quarter of a key, and for the sums four columns of some values.
    key, lane = divmod(group.thread, _LANES)
    teams, (team, quad) = group.threads // quads, divmod(group.thread, quads)
    columns = [base + 4 * lane for base in range(0, size, 4 * _LANES)]
    places = [base + team for base in range(0, split.run, teams)]
    weights = kp.shared((split.heads, split.run))
    peaks, totals = [kp.var(LOWEST) for _ in heads], [kp.var(0.0) for _ in heads]
    sums = [[kp.var(0.0) for _ in range(4)] for _ in heads]
    most = kp.ceil_div(facts.key_length, split.parts * split.run)
    for base in kp.range(start, stop, split.run, limit=most):
        # All of a trip's loads are under way before any is waited for.
        is_key, count = base + key < stop, kp.minimum(stop - base, split.run)
        keys = [k.load(base + key, column, is_key & (column < size)) for column in columns]
        values = [v.load(base + at, 4 * quad, (at < count) & (team < teams)) for at in places]
        dots = [kp.value(0.0) for _ in heads]
        with kp.fast_math():
            for column, four in zip(columns, keys, strict=True):
                for n in heads:
                    own = queries.load4(n * size + kp.minimum(column, size - 4))
                    for a, b in zip(own, four, strict=True):
                        dots[n] = kp.fma(a, b, dots[n])
        scores = [kp.where(is_key, dot, -math.inf) for dot in _each(dots, operator.add, _LANES)]
        for n, highest in enumerate(_each(scores, kp.fast_maximum, group.threads)):
            top = kp.fast_maximum(peaks[n], highest)
            decay, weight = kp.fast_exp(peaks[n] - top), kp.fast_exp(scores[n] - top)
            peaks[n].set(top)
            totals[n].set(totals[n] * decay + weight)
            for running in sums[n]:
                running.set(running * decay)
            with kp.when(lane == 0):
                weights[n, key] = weight
        kp.barrier(shared_only=True)
        for at, four in zip(places, values, strict=True):
            for n in heads:
                weight = weights[n, kp.minimum(at, split.run - 1)]
                for running, value in zip(sums[n], four, strict=True):
                    running.set(kp.fma(weight, value, running))
        kp.barrier(shared_only=True)

    with kp.when(start < stop):
        shares = kp.shared((split.heads, 4 * group.threads))
        for n in heads:
            shares.store4(4 * (n * group.threads + group.thread), sums[n])
        # Each of a key's lanes has counted its weight.
        whole = [total / _LANES for total in _each(totals, operator.add, group.threads)]
        kp.barrier(shared_only=True)
        for n in heads:
            target = (row * facts.heads + first + n) * split.parts + part
            # The heads start at different threads, so that more of them work.
            column = (group.thread + n * size) % group.threads
            with kp.when(column < size):
                summed = kp.var(0.0)
                for other in kp.range(teams, unroll=teams <= _MOST_UNROLLED_TEAMS):
                    summed += shares[n, other * size + column]
                averages[target * size + column] = summed / whole[n]
            with kp.when(group.thread == 0):
                log_sum_exp[target] = peaks[n] + kp.log(whole[n])


def _each(
    values: Sequence[kp.Value], combine: Callable[..., Any], width: int
) -> tuple[kp.Value, ...]:
    """Reduces several values in one exchange."""
    results: tuple[kp.Value, ...] = kp.group_reduce(
        tuple(map(kp.value, values)), lambda a, b: tuple(map(combine, a, b)), width
    )
    return results


def _merge(
    i: kp.Value,
    averages: kp.Input,
    log_sum_exp: kp.Input,
    positions: kp.Input,
    *,
    facts: AttentionFacts,
    split: Split,
) -> kp.Value:
    batch, query, number, column = kp.unravel(i, facts.shape)
    head = Head(facts, batch, number, offset=offset_of(positions, batch, facts))
    low, high, share = split.stretch(head, query)
    first, last = i // facts.head_size * split.parts, kp.maximum(high - low - 1, 0) // share
    # The last part is read in place of those that are not there, so that no load is in a branch.
    places = [first + kp.minimum(last, part) for part in range(split.parts)]
    logs = [kp.where(n <= last, log_sum_exp[at], -math.inf) for n, at in enumerate(places)]
    values = [averages[at * facts.head_size + column] for at in places]
    peak = kp.value(LOWEST)
    for log in logs:
        peak = kp.fast_maximum(peak, log)
    # The loop keeps this launch out of its readers, each of whose groups would repeat it.
    result = kp.var(0.0)
    for _ in kp.range(0, (low < high).astype(kp.int32), limit=1):
        weights = [kp.fast_exp(log - peak) for log in logs]
        result.set(sum(map(operator.mul, weights, values)) / sum(weights))
    return result


def attend(plan: kp.Plan, facts: AttentionFacts, *arrays: kp.Array) -> kp.Array:
    """SlotAttention's output, from its inputs with four axes."""
    size, sharing = kp.static((facts.head_size, facts.sharing))
    heads = max(n for n in range(1, _MOST_HEADS + 1) if sharing % n == 0)
    threads = min(256, plan.limits.group_size)
    if 20 * heads * threads + 4 * heads * size > plan.limits.shared_bytes:
        threads //= 2
    if size % 4 or size > threads:
        raise kr.Declined(f"splits take heads whose size is a multiple of 4 up to {threads}")
    rows, bundles, run = facts.batch * facts.length, facts.heads // heads, threads // _LANES
    wanted = kp.ceil_div(4 * plan.limits.compute_units, rows * bundles)
    count = min(max(wanted, 2), _MOST_SPLITS, kp.ceil_div(facts.key_length, run))
    split = Split(1 << int(count - 1).bit_length(), heads, run)
    form: dict[str, Any] = {"facts": facts, "split": split}
    shape = rows * facts.heads, split.parts
    metas = kr.Meta((*shape, size), kr.float32), kr.Meta(shape, kr.float32)
    parts = plan.group(
        _attend, metas, *arrays, groups=(shape[1], rows, bundles), threads=threads, **form
    )
    merged: kp.Array = plan.map(_merge, plan.call.output, *parts, arrays[3], **form)
    return merged
