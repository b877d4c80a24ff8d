"""Running sums and products over an [outer, length, inner] view.

A long axis is cut into runs. One pass totals each run, an exclusive scan of those totals gives
what is carried into each, and a last pass scans within the runs.
"""

import itertools
import math

import kernelry_portable as kp
from kernelry_portable.kernels import reducers
from kernelry_portable.kernels.reducers import Reducer, working_dtype
from kernelry_portable.kernels.reduction import declare_twins
from kernelry_portable.kernels.reduction_passes import SHORT_RUN, THREADS, reduce_runs

_REDUCERS = {"Cumprod": reducers.PRODUCT, "Cumsum": reducers.SUM}

_ITEMS = 8  # neighbours of a row that a thread scans in its registers
_COLUMN_LOADS = 4
_ENOUGH_THREADS = 2**18
_MOST_TRIPS = 512


def _carried(reducer: Reducer, x: kp.Input, carries: kp.Input | None, index: kp.Value) -> kp.Var:
    return reducer.start(x.dtype)[0] if carries is None else kp.var(carries[index])


def _by_element(
    i: kp.Value,
    x: kp.Input,
    carries: kp.Input | None,
    *,
    reducer: Reducer,
    run: int,
    exclusive: bool,
    reverse: bool,
) -> kp.Value:
    """Each element combines its own share of its run."""
    _, length, inner = x.shape
    outer, position, column = kp.unravel(i, x.shape)
    part = position // run
    total = _carried(
        reducer, x, carries, (outer * kp.ceil_div(length, run) + part) * inner + column
    )
    backwards = kp.value(kp.dynamic(int(reverse))) == 1
    first = kp.where(backwards, kp.minimum(part * run + run, length) - 1, part * run)
    count = kp.abs(position - first) + kp.dynamic(int(not exclusive))
    for step in kp.range(count, limit=run):
        index = kp.ravel((outer, first + kp.where(backwards, -step, step), column), x.shape)
        total.set(reducer.operation(total, x[index]))
    return total


def _columns_by_thread(
    group: kp.Group,
    x: kp.Input,
    carries: kp.Input | None,
    result: kp.Output,
    *,
    reducer: Reducer,
    run: int,
    exclusive: bool,
    reverse: bool,
) -> None:
    """Each thread walks one run of one column, beside the threads of the neighbouring columns."""
    rows, length, inner = x.shape
    runs = kp.ceil_div(length, run)
    thread = group.id * THREADS + group.thread
    with kp.when(thread < rows * runs * inner):
        outer, part, column = kp.unravel(thread, (rows, runs, inner))
        count = kp.minimum(run, length - part * run)
        total = _carried(reducer, x, carries, thread)
        for trip in kp.range(0, run, _COLUMN_LOADS):
            loaded = []
            for step in (trip + load for load in range(_COLUMN_LOADS)):
                along = part * run + (count - 1 - step if reverse else step)
                index = kp.ravel((outer, along, column), x.shape)
                loaded.append((index, step < count, reducer.load(x, index, step < count, 1)[0]))
            for index, inside, value in loaded:
                before = total.get()
                total.set(reducer.operation(before, value))
                with kp.when(inside):
                    result[index] = before if exclusive else total


def _rows_by_group(
    group: kp.Group,
    x: kp.Input,
    carries: kp.Input | None,
    result: kp.Output,
    *,
    reducer: Reducer,
    run: int,
    exclusive: bool,
    reverse: bool,
    vector: int,
) -> None:
    """Each group scans one run of a contiguous row, a tile at a time."""
    length, tile = x.shape[1], group.threads * _ITEMS
    row, part = group.ids
    start, count = row * length + part * run, kp.minimum(run, length - part * run)
    tiles, direction = kp.ceil_div(run, tile), -1 if reverse else 1
    carry = _carried(reducer, x, carries, group.id)
    for trip in kp.range(tiles):
        block = trip * group.threads + group.thread
        first = (tiles * group.threads - 1 - block if reverse else block) * _ITEMS
        offsets = [first + item for item in range(0, _ITEMS, vector)]
        items = [v for at in offsets for v in reducer.load(x, start + at, at < count, vector)]
        running = list(itertools.accumulate(items[::direction], reducer.operation))

        identity = reducer.identity(working_dtype(x.dtype))
        earlier, whole = kp.group_scan(running[-1], reducer.operation, identity)
        before = reducer.operation(carry.get(), earlier)
        carry.set(reducer.operation(carry, whole))

        scanned = [reducer.operation(before, value) for value in running]
        scanned = ([before, *scanned[:-1]] if exclusive else scanned)[::direction]
        for item, at in enumerate(offsets):
            with kp.when(at < count):
                if vector == 4:
                    result.store4(start + at, scanned[4 * item : 4 * item + 4])
                else:
                    result[start + at] = scanned[item]


def _row_threads(length: int) -> int:
    return 32 if length <= 1024 else THREADS


def _choose_run(shape: tuple[int, ...], by_group: bool) -> int:
    """Cutting an axis costs a second reading of it, so cut only as far as a device needs."""
    outer, length, inner = shape
    if not by_group or length <= SHORT_RUN:
        return min(length, SHORT_RUN)
    threads = _row_threads(length) if inner == 1 else 1
    per_trip = threads * _ITEMS if inner == 1 else _COLUMN_LOADS
    trips = kp.ceil_div(length, per_trip)
    runs = max(1, min(_ENOUGH_THREADS // (outer * inner * threads), trips // 8))
    return min(kp.ceil_div(trips, runs), _MOST_TRIPS) * per_trip


def _scan_middle(
    plan: kp.Plan, reducer: Reducer, x: kp.Array, exclusive: bool, reverse: bool, by_group: bool
) -> kp.Array:
    outer, length, inner = x.shape
    run = _choose_run(x.shape, by_group)
    runs, carries = kp.ceil_div(length, run), None
    if runs > 1:
        (totals,) = reduce_runs(plan, reducer, (x,), run, by_group)
        carries = _scan_middle(plan, reducer, totals, True, reverse, by_group)
    arguments = (x.meta, x, carries)
    options = {
        "reducer": reducer,
        "run": kp.dynamic(int(run)),
        "exclusive": exclusive,
        "reverse": reverse,
    }

    if not by_group or length <= SHORT_RUN:
        return plan.map(_by_element, *arguments, **options)
    if inner > 1:
        groups = kp.ceil_div(outer * runs * inner, THREADS)
        return plan.group(_columns_by_thread, *arguments, groups=groups, threads=THREADS, **options)
    return plan.group(
        _rows_by_group,
        *arguments,
        groups=(outer, runs),
        threads=_row_threads(length),
        vector=4 if length % 4 == 0 else 1,
        **options,
    )


def _scan(plan: kp.Plan, x: kp.Array, by_group: bool) -> kp.Array:
    attrs, axis = plan.call.attrs, plan.call.attrs["axis"]
    view = x.reshape((math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))
    reducer = _REDUCERS[plan.call.kernel]
    return _scan_middle(plan, reducer, view, attrs["exclusive"], attrs["reverse"], by_group)


for _name in _REDUCERS:
    declare_twins(_name, _scan)
