"""Sorting, searching and counting."""

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels.segments import count_ids, sum_segments
from kernelry_portable.kernels.sorting import bisect, key_dtype, sort_key
from kernelry_portable.kernels.views import around, copy_view


def _keys(i: kp.Value, lines: kp.Input, *, flip: int) -> kp.Value:
    """A row of keys for each line along the middle axis; a `flip` of -1 reverses their order."""
    outer, inner, at = kp.unravel(i, (lines.shape[0], lines.shape[2], lines.shape[1]))
    return sort_key(lines[outer, at, inner]) ^ flip


@kp.plan("ArgSort")
def arg_sort(plan: kp.Plan, x: kp.Array, *, axis: int, descending: bool, out: kr.Meta) -> kp.Array:
    from kernelry_portable.kernels.ordering import sort_rows

    outer, length, inner = around(x.shape, axis)
    meta, flip = kr.Meta((outer * inner, length), key_dtype(x.dtype)), kp.dynamic(-int(descending))
    keys = plan.map(_keys, meta, x.reshape((outer, length, inner)), flip=flip)
    order = sort_rows(plan, keys, length)[1]
    return copy_view(plan, order, out, (outer, length, inner), (inner * length, 1, length))


@kp.plan("Sort", derive=False)
def sort(plan: kp.Plan, x: kp.Array, *, axis: int, descending: bool) -> kp.Array:
    from kernelry_portable.kernels.ordering import sort_elements

    outer, length, inner = around(x.shape, axis)
    if inner > 1:
        raise kr.Declined("the composite moves the axis to the end")
    flip = kp.dynamic(-int(descending))
    return sort_elements(plan, x.reshape((outer, length)), lambda each: sort_key(each) ^ flip)


@kp.plan("TopK")
def top_k(plan: kp.Plan, x: kp.Array, *, k: int, out: kr.Meta) -> tuple[kp.Array, kp.Array]:
    from kernelry_portable.kernels.ordering import first_columns, pick

    order = first_columns(plan, x.reshape((-1, x.shape[-1])), lambda each: ~sort_key(each), k)
    return plan.map(pick, out, x, order), order


@kp.kernel("SearchSorted", derive=False)
def search_sorted(i: kp.Value, rows: kp.Input, values: kp.Input, *, side: str) -> kp.Value:
    length, key = rows.shape[-1], sort_key(values[i])
    start = i // (values.shape[-1] if rows.ndim > 1 else values.size) * length

    def is_before(at: kp.Value) -> kp.Value:
        other = sort_key(rows[start + at])
        return other < key if side == "left" else other <= key

    return bisect(0, length, length, is_before)


def _bins_by_row(i: kp.Value, x: kp.Input, *, size: int) -> kp.Value:
    return kp.where((x[i] >= 0) & (x[i] < size), i // x.shape[1] * size + x[i], -1)


def _report(i: kp.Value, counts: kp.Input, *, most: int, out: kr.Meta) -> kp.Value:
    return kp.minimum(counts[i], most).astype(out.dtype)


@kp.plan("Bincount")
@kp.plan("DenseBincount")
def bincount(
    plan: kp.Plan, x: kp.Array, weights: kp.Array | None, *, size: int, out: kr.Meta
) -> kp.Array:
    binary = plan.call.attrs.get("binary_output", False)
    bins = plan.map(_bins_by_row, x.meta, x, size=size) if out.ndim == 2 else x
    if weights is not None and plan.call.facts and not binary:
        return sum_segments(plan, weights.reshape((x.size, 1)), bins, out.size)
    counts = count_ids(plan, bins, out.size)
    return plan.map(_report, out, counts, most=kp.dynamic(1 if binary else x.size))
