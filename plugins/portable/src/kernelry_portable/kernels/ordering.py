"""Which method puts rows in order: merging, a radix sort, or selecting the first few.

Their times depend on the data, so they are counted and not measured. The unit is the time that
one key takes in one merge.
"""

import math
from collections.abc import Mapping

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels import radix, selection, sorting
from kernelry_portable.runtime.autotuning import autotune

# As many keys as a large GPU merges while it starts a launch.
_LAUNCH = 1 << 17
# Ten merges in shared memory count as this many through the device's memory.
_TILE_MERGES = 2
# A digit moves a quarter more bytes than a merge, and does no searching.
_DIGIT = 1.25
# Without subgroups, each key is compared with 31 others, between barriers.
_DIGIT_WITHOUT_SUBGROUPS = 3
# One group selects from a list, and no sooner if there are fewer than so many.
_GROUPS_AT_ONCE = 256


def sort_rows(plan: kp.Plan, keys: kp.Array, count: int) -> tuple[kp.Array, kp.Array]:
    """The `count` smallest of each row of a matrix of keys, in order, and their columns."""
    if count == keys.shape[1] and _prefers_radix(plan, keys):
        with plan.attempt():
            return radix.radix_sort(plan, keys)
    return sorting.merge_sort(plan, keys, count)


def sort_elements(plan: kp.Plan, x: kp.Array, key_of: radix.KeyOf) -> kp.Array:
    """Each row of a matrix, in the order of its elements' keys."""
    # The radix sort stores elements one by one, and through shared memory.
    if x.dtype.itemsize >= 4 and _prefers_radix(plan, x):
        with plan.attempt():
            return radix.radix_sort_elements(plan, x, key_of)
    return plan.map(pick, x.meta, x, sort_rows(plan, _keys_of(plan, x, key_of), x.shape[1])[1])


def pick(i: kp.Value, x: kp.Input, columns: kp.Input) -> kp.Value:
    """From each row, the elements in these columns."""
    return x[i // columns.shape[1] * x.shape[-1] + columns[i]]


def _prefers_radix(plan: kp.Plan, x: kp.Array) -> bool:
    rows, length = x.shape
    if not plan.has_groups or length <= sorting.TILE:
        return False
    digit = _DIGIT if radix.has_subgroups(plan) else _DIGIT_WITHOUT_SUBGROUPS
    digits = len(radix.shifts_for(plan, sorting.key_dtype(x.dtype)))
    cost = digits * (digit * rows * max(length, 1 << 14) + 4 * _LAUNCH)
    if plan.backend and plan.backend.emulated:  # Its tiles are too small to gain there.
        cost = math.inf
    return _cheapest({"merge": _merging(rows, length, length), "radix": cost}) == "radix"


def first_columns(plan: kp.Plan, x: kp.Array, key_of: radix.KeyOf, count: int) -> kp.Array:
    """The columns of the `count` elements of each row whose keys are smallest, in order."""
    (rows, length), dtype = x.shape, sorting.key_dtype(x.dtype)
    costs = {"sort": _merging(rows, length, count)}
    if plan.has_groups and length > max(sorting.TILE, 2 * count):
        chunk = selection.chunk_for(length, count)
        lists = [length] if chunk == 1 else [length / chunk, count * chunk]
        selecting = sum(each * max(rows, _GROUPS_AT_ONCE) + 2 * _LAUNCH for each in lists)
        costs["select"] = x.size / 8 + selecting + _merging(rows, count, count)

    def order_of(keys: kp.Array) -> kp.Array:
        return sort_rows(plan, keys, count)[1]

    if _cheapest(costs) == "select":
        with plan.attempt():
            return selection.select_rows(plan, x, key_of, kr.Meta((rows, count), dtype), order_of)
    return order_of(_keys_of(plan, x, key_of))


def _keys_of(plan: kp.Plan, x: kp.Array, key_of: radix.KeyOf) -> kp.Array:
    return plan.map(_keys, kr.Meta(x.shape, sorting.key_dtype(x.dtype)), x, key_of=key_of)


def _keys(i: kp.Value, x: kp.Input, *, key_of: radix.KeyOf) -> kp.Value:
    return key_of(x[i])


def _merging(rows: int, length: int, count: int) -> float:
    """Each merge keeps the first `count` of its pair of runs."""
    cost, run = _TILE_MERGES * (rows * length + _LAUNCH), sorting.TILE
    while run < length:
        run *= 2
        cost += rows * math.ceil(length / run) * min(run, count, length) + _LAUNCH
    return cost


def _cheapest(costs: Mapping[str, float]) -> str:
    # With no backend nothing is timed, and the kit still learns of the choice.
    return autotune(None, None, costs, costs.__getitem__, lambda _: 0.0)[0]
