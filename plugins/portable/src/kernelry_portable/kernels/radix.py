"""A stable radix sort of long rows of keys, from the lowest digit up.

Each digit takes three launches, so that no group waits for another: one counts the digits in each
tile, one sums those counts along the row, and one moves the keys. A group has a thread for each
value of a digit.
"""

import functools
import operator
from collections.abc import Callable

import numpy as np

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels.sorting import key_dtype
from kernelry_portable.language.shuffles import native_size

KeyOf = Callable[[kp.Value], kp.Value]

_MOST_THREADS = 256
_SUBGROUPS = 8
_KEYS_A_THREAD = 16
# Software drivers take long to compile the barriers that each key needs there.
_KEYS_A_THREAD_IN_SOFTWARE = 1


def unsigned(key: kp.Value) -> kp.Value:
    """An unsigned integer in the same order as a key."""
    return (key ^ kr.iinfo(key.dtype).min).bitcast(
        kp.uint64 if key.dtype == kp.int64 else kp.uint32
    )


def digit_of(key: kp.Value, shift: kp.Value, radix: int) -> kp.Value:
    """The digit of a key that begins at a bit."""
    bits = unsigned(key)
    return (bits >> shift.astype(bits.dtype)).astype(kp.int32) & radix - 1


def threads_for(plan: kp.Plan) -> int:
    """The size of a group, which is also the radix."""
    most = min(_MOST_THREADS, _SUBGROUPS * plan.subgroup_size, plan.limits.group_size)
    return max(2, 1 << most.bit_length() - 1)


def has_subgroups(plan: kp.Plan) -> bool:
    """Whether the subgroups are the device's own."""
    return native_size(plan._target.natives, threads_for(plan)) > 0


def shifts_for(plan: kp.Plan, dtype: kr.DType) -> range:
    """The first bit of each digit."""
    return range(0, 8 * dtype.itemsize, threads_for(plan).bit_length() - 1)


def _count_digits(
    group: kp.Group, keys: kp.Input, shift: kp.Input, counts: kp.Output, *, each: int, key_of: KeyOf
) -> None:
    (row, tile), radix = group.ids, group.threads
    columns = [(tile * each + k) * radix + group.thread for k in range(each)]
    digits = [digit_of(key_of(keys.get((row, column))), shift[0], radix) for column in columns]
    histogram = kp.shared(radix, kp.int32)
    histogram[group.thread] = 0
    kp.barrier(shared_only=True)
    for column, digit in zip(columns, digits, strict=True):
        with kp.when(column < keys.shape[1]):
            histogram.atomic_add(digit, 1)
    kp.barrier(shared_only=True)
    counts[row, group.thread, tile] = histogram[group.thread]


def _sum_counts(group: kp.Group, counts: kp.Input, earlier: kp.Output, totals: kp.Output) -> None:
    """How often a digit is in the tiles before each, and in the whole row."""
    row, digit = group.ids
    total = kp.var(0)
    for first in kp.range(0, counts.shape[2], group.threads):
        place = row, digit, first + group.thread
        before, together = kp.group_scan(counts.get(place), operator.add, 0)
        earlier.put(place, total + before)
        total += together
    with kp.when(group.thread == 0):
        totals[row, digit] = total


def _set_bits(word: kp.Value) -> kp.Value:
    word = word - ((word >> 1) & 0x55555555)
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).astype(kp.int32)


def _highest_bit(word: kp.Value) -> kp.Value:
    # Without the bit after the highest, the float cannot round up to the next power of two.
    return ((word & ~(word >> 1)).astype(kp.float32).bitcast(kp.int32) >> 23) - 127


def _peers_by_ballots(group: kp.Group, digit: kp.Value) -> kp.Value:
    """A bit for each lane of the subgroup that has the same digit."""
    peers = kp.var((1 << group.subgroup_size) - 1, kp.uint32)
    for bit in kp.range(group.threads.bit_length() - 1):
        is_set = digit & (1 << bit) != 0
        votes = kp.subgroup_ballot(is_set)
        peers.set(peers & kp.where(is_set, votes, ~votes))
    return peers.get()


def _peers_through_memory(group: kp.Group, digit: kp.Value, shown: kp.Output) -> kp.Value:
    """The same where each ballot would take several barriers."""
    shown[group.thread], peers = digit, kp.var(0, kp.uint32)
    kp.barrier(shared_only=True)
    for lane in kp.range(group.subgroup_size):
        is_peer = shown[group.thread - group.lane + lane] == digit
        peers.set(peers | is_peer.astype(kp.uint32) << lane.astype(kp.uint32))
    return peers.get()


def _take_turn(group: kp.Group, digit: kp.Value, peers: kp.Value, counters: kp.Output) -> kp.Value:
    """Count each lane's digit in the subgroup's counters; say how many like it came first."""
    below = _set_bits(peers & (kp.value(1, kp.uint32) << group.lane.astype(kp.uint32)) - 1)
    last, counted = _highest_bit(peers), kp.var(0)
    with kp.when(group.lane == last):
        counted.set(counters.atomic_add((group.thread // group.subgroup_size, digit), below + 1))
    return kp.subgroup_shuffle(counted.get(), last) + below


def _move_keys(
    group: kp.Group,
    keys: kp.Input,
    order: kp.Input | None,
    shift: kp.Input,
    earlier: kp.Input,
    totals: kp.Input,
    moved_keys: kp.Output,
    moved_order: kp.Output | None = None,
    *,
    each: int,
    key_of: KeyOf,
    has_ballots: bool,
) -> None:
    """Sort a tile by a digit in shared memory, so that neighbouring threads store neighbours."""
    (row, tile), thread, radix, size = group.ids, group.thread, group.threads, group.subgroup_size
    own, subgroups, first = thread // size, radix // size, tile * (each * radix)
    columns = [first + (own * each + k) * size + group.lane for k in range(each)]
    held = [keys.get((row, column)) for column in columns]
    # Filling a short tile with the last digit is harmless, since a stable sort leaves those last.
    digits = [
        kp.where(column < keys.shape[1], digit_of(key_of(key), shift[0], radix), radix - 1)
        for column, key in zip(columns, held, strict=True)
    ]
    counters = kp.shared((subgroups, radix), kp.int32)
    for subgroup in range(subgroups):
        counters[subgroup, thread] = 0
    kp.barrier(shared_only=True)
    shown = functools.partial(_peers_through_memory, shown=kp.shared(radix, kp.int32))
    peers_of = _peers_by_ballots if has_ballots else shown
    turns = [_take_turn(group, digit, peers_of(group, digit), counters) for digit in digits]
    kp.barrier(shared_only=True)

    counts = [counters[subgroup, thread] for subgroup in range(subgroups)]
    sizes = sum(counts[1:], counts[0]), totals[row, thread]
    (in_tile, in_row), _ = kp.group_scan(sizes, lambda a, b: (a[0] + b[0], a[1] + b[1]), (0, 0))
    distances = kp.shared(radix, kp.int32)
    distances[thread] = in_row + earlier[row, thread, tile] - in_tile
    for subgroup, count in enumerate(counts):
        counters[subgroup, thread] = in_tile
        in_tile = in_tile + count
    kp.barrier(shared_only=True)

    places = [counters[own, digit] + turn for digit, turn in zip(digits, turns, strict=True)]
    staged = kp.shared(each * radix, keys.value_dtype)
    slots = [k * radix + thread for k in range(each)]
    for place, key in zip(places, held, strict=True):
        staged[place] = key
    origins = columns if order is None else [order.get((row, column)) for column in columns]
    kp.barrier(shared_only=True)
    targets = []
    for slot in slots:
        key = staged[slot]
        targets.append((row, distances[digit_of(key_of(key), shift[0], radix)] + slot))
        moved_keys.put(targets[-1], key, where=first + slot < keys.shape[1])
    if moved_order is None:
        return
    kp.barrier(shared_only=True)
    for place, origin in zip(places, origins, strict=True):
        staged[place] = origin.astype(keys.dtype)
    kp.barrier(shared_only=True)
    for slot, target in zip(slots, targets, strict=True):
        moved_order.put(target, staged[slot].astype(kp.int32), where=first + slot < keys.shape[1])


def radix_sort(plan: kp.Plan, keys: kp.Array) -> tuple[kp.Array, kp.Array]:
    """Each row of a matrix of keys in order, and their columns."""
    ordered, order = _sort(plan, keys, lambda key: key, [kr.Meta(keys.shape, kp.int32)])
    return ordered, order


def radix_sort_elements(plan: kp.Plan, x: kp.Array, key_of: KeyOf) -> kp.Array:
    """Each row of a matrix in the order of its elements' keys. That moves half as many bytes."""
    return _sort(plan, x, key_of, [])[0]


def _sort(plan: kp.Plan, x: kp.Array, key_of: KeyOf, more: list[kr.Meta]) -> tuple[kp.Array, ...]:
    (rows, length), radix, dtype = x.shape, threads_for(plan), key_dtype(x.dtype)
    each = _KEYS_A_THREAD * 4 // dtype.itemsize // (1 + (plan.limits.shared_bytes < 32 << 10))
    if plan.backend and plan.backend.emulated:
        each = _KEYS_A_THREAD_IN_SOFTWARE
    tiles = kp.ceil_div(length, each * radix)
    by_tile = {"groups": (rows, tiles), "threads": radix, "each": each, "key_of": key_of}
    by_digit = kr.Meta((rows, radix, tiles), kp.int32), kr.Meta((rows, radix), kp.int32)
    moved: tuple[kp.Array, ...] = (x,)
    for bit in shifts_for(plan, dtype):
        # In a table, since `kr.jit` would compile a program for each number.
        shift = plan.constant(np.array([bit], np.int32))
        counts = plan.group(_count_digits, by_digit[0], moved[0], shift, **by_tile)
        sums = plan.group(_sum_counts, by_digit, counts, groups=(rows, radix), threads=radix)
        arrays = moved[0], moved[1] if moved[1:] else None, shift, *sums
        moved = plan.group(
            _move_keys, [x.meta, *more], *arrays, has_ballots=has_subgroups(plan), **by_tile
        )
    return moved
