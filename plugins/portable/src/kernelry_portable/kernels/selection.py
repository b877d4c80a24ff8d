"""The few smallest keys of long rows, found without sorting the others.

A row is cut into chunks. Its `count` smallest keys lie in the `count` chunks whose own smallest
come first, so one pass over the row leaves two short lists to select from: the chunks' smallest
keys, and the keys of the chosen chunks. Everything stays in the row's order, which settles ties.
"""

import math
import operator
from collections.abc import Callable

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels.radix import KeyOf, digit_of, unsigned

# The threads that share a chunk, and how many keys each of them reads in a trip.
_TEAM, _KEYS_A_TRIP = 8, 4
_LEAST_CHUNK = _TEAM * _KEYS_A_TRIP


def chunk_for(length: int, count: int) -> int:
    """The chunk that makes the two lists about as long; 1 if chunks would leave out too little."""
    if length < 4 * count * _LEAST_CHUNK:
        return 1
    return _LEAST_CHUNK * max(1, round(math.sqrt(length / count) / _LEAST_CHUNK))


def _smallest_in_chunks(
    group: kp.Group, x: kp.Input, smallest: kp.Output, *, key_of: KeyOf, chunk: int
) -> None:
    team, lane = divmod(group.thread, _TEAM)
    row, number = group.ids[0], group.ids[1] * (group.threads // _TEAM) + team
    least = kp.var(kr.iinfo(smallest.dtype).max, smallest.dtype)
    for first in kp.range(0, chunk, _LEAST_CHUNK):
        for step in range(0, _LEAST_CHUNK, _TEAM):
            column = kp.minimum(number * chunk + first + step + lane, x.shape[1] - 1)
            least.set(kp.minimum(least, key_of(x[row, column])))
    found = kp.group_reduce(least.get(), kp.minimum, _TEAM)
    smallest.put((row, number), found, where=(lane == 0) & (number < smallest.shape[1]))


def _column(chunks: kp.Input | None, chunk: int, row: kp.Value, place: kp.Value) -> kp.Value:
    """Where in its row a key of the chosen chunks is."""
    return place if chunks is None else chunks[row, place // chunk] * chunk + place % chunk


def _keys_of_chunks(
    i: kp.Value, x: kp.Input, chunks: kp.Input | None, *, key_of: KeyOf, chunk: int, out: kr.Meta
) -> kp.Value:
    row, place = divmod(i, out.shape[1])
    column = _column(chunks, chunk, row, place)
    # What fills the last chunk comes after all of the row, and so loses every tie.
    return kp.where(column < x.shape[1], key_of(x.get((row, column))), kr.iinfo(out.dtype).max)


def _last_taken(group: kp.Group, keys: kp.Input, count: int) -> tuple[kp.Value, kp.Value]:
    """The `count`-th smallest key of the group's row, unsigned, and how many such are needed."""
    radix, width = group.threads, group.threads.bit_length() - 1
    dtype, digits = unsigned(kp.value(0, keys.dtype)).dtype, -(-8 * keys.dtype.itemsize // width)
    histogram, verdict = kp.shared(radix, kp.int32), kp.shared(2, kp.int32)
    prefix, known, needed = kp.var(0, dtype), kp.var(0, dtype), kp.var(count)
    for number in kp.range(digits):
        shift = (digits - 1 - number) * width
        histogram[group.thread] = 0
        kp.barrier(shared_only=True)
        for column in kp.range(group.thread, keys.shape[1], radix):
            key = keys[group.id, column]
            with kp.when(unsigned(key) & known == prefix):
                histogram.atomic_add(digit_of(key, shift, radix), 1)
        kp.barrier(shared_only=True)
        alike = histogram[group.thread]
        smaller, _ = kp.group_scan(alike, operator.add, 0)
        with kp.when((smaller < needed) & (needed <= smaller + alike)):
            verdict[0], verdict[1] = group.thread, needed - smaller
        kp.barrier(shared_only=True)
        prefix.set(prefix | verdict[0].astype(dtype) << shift.astype(dtype))
        known.set(known | kp.value(radix - 1, dtype) << shift.astype(dtype))
        needed.set(verdict[1])
    return prefix.get(), needed.get()


def _select(group: kp.Group, keys: kp.Input, chosen: kp.Output, places: kp.Output) -> None:
    """Keep the smallest keys of a row, in the order in which they stand."""
    row, length = group.id, keys.shape[1]
    last, needed = _last_taken(group, keys, chosen.shape[1])
    run = kp.ceil_div(length, group.threads)
    first, stop = group.thread * run, kp.minimum(group.thread * run + run, length)
    smaller, equal = kp.var(0), kp.var(0)

    def count(bits: kp.Value) -> None:
        smaller.set(smaller + (bits < last).astype(kp.int32))
        equal.set(equal + (bits == last).astype(kp.int32))

    for column in kp.range(first, stop, limit=run):
        count(unsigned(keys[row, column]))
    counts = smaller.get(), equal.get()
    before, _ = kp.group_scan(counts, lambda a, b: (a[0] + b[0], a[1] + b[1]), (0, 0))
    smaller.set(before[0])
    equal.set(before[1])
    for column in kp.range(first, stop, limit=run):
        key = keys[row, column]
        bits, place = unsigned(key), smaller + kp.minimum(equal, needed)
        with kp.when((bits < last) | ((bits == last) & (equal < needed))):
            chosen[row, place], places[row, place] = key, column
        count(bits)


def _columns_in_order(
    i: kp.Value, order: kp.Input, places: kp.Input, chunks: kp.Input | None, *, chunk: int
) -> kp.Value:
    row = i // order.shape[1]
    return _column(chunks, chunk, row, places[row, order[i]])


def select_rows(
    plan: kp.Plan,
    x: kp.Array,
    key_of: KeyOf,
    meta: kr.Meta,
    order_of: Callable[[kp.Array], kp.Array],
) -> kp.Array:
    """The columns of the smallest keys of each row of a matrix, in order.

    `meta` describes those keys, and `order_of` gives the columns that sort each row of them.
    """
    (rows, length), count = x.shape, meta.shape[1]
    threads = 256 if plan.limits.group_size >= 256 else 64
    chunk, chunks = kp.dynamic(chunk_for(length, count)), None
    metas, keywords = (meta, kr.Meta(meta.shape, kp.int32)), {"key_of": key_of, "chunk": chunk}
    if chunk > 1:
        by_chunk = kr.Meta((rows, kp.ceil_div(length, chunk)), meta.dtype)
        groups = rows, kp.ceil_div(by_chunk.shape[1], threads // _TEAM)
        smallest = plan.group(
            _smallest_in_chunks, by_chunk, x, groups=groups, threads=threads, **keywords
        )
        chunks, length = (
            plan.group(_select, metas, smallest, groups=rows, threads=threads)[1],
            count,
        )
    listed = kr.Meta((rows, length * chunk), meta.dtype)
    keys = plan.map(_keys_of_chunks, listed, x, chunks, **keywords)
    chosen, places = plan.group(_select, metas, keys, groups=rows, threads=threads)
    return plan.map(_columns_in_order, metas[1], order_of(chosen), places, chunks, chunk=chunk)
