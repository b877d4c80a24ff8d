"""The gradient of an embedding."""

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.checks import wide_dtype
from kernelry_fused.kernels.embedding import EmbeddingGrad
from kernelry_fused.portable.rows import threads_for

# A small table alone gives too few threads, so the ids are cut into runs that are summed apart.
_THREADS_WANTED = 1 << 20
_SHORTEST_RUN = 128
_PLACES_A_TRIP = 8


def _find(ids: kp.Input, row: kp.Value, start: kp.Value, run: int) -> kp.Value:
    """The first place from `start` to the end of its run that names a row; else `ids.size`."""
    found = kp.var(ids.size)
    stop = kp.minimum((start // run + 1) * run, ids.size)
    # Several places a trip, since a thread that may leave early waits for each trip's loads.
    for place in kp.range(start, stop, _PLACES_A_TRIP, limit=kp.ceil_div(run, _PLACES_A_TRIP)):
        for at in (place + more for more in reversed(range(_PLACES_A_TRIP))):
            found.set(kp.where((at < stop) & (ids.get(at) == row), at, found))
        kp.break_if(found < ids.size)
    return found.get()


def _link(i: kp.Value, ids: kp.Input, *, rows: int, run: int) -> kp.Value:
    """For each place, the next in its run with its id; then, for each run and row, the first."""
    is_place = i < ids.size
    part, row = divmod(kp.maximum(i - ids.size, 0), rows)
    found = _find(
        ids, kp.where(is_place, ids.get(i), row), kp.where(is_place, i + 1, part * run), run
    )
    return kp.where(is_place & ((i + 1) % run == 0), ids.size, found)


def _chain_sum(
    dy: kp.Input, links: kp.Input, first: kp.Value, column: kp.Value, run: int
) -> kp.Value:
    place, total = kp.var(first), kp.var(0.0)
    for _ in kp.range(run):
        kp.break_if(place >= dy.shape[0])
        total += dy[place, column]
        place.set(links[place])
    return total


def _sum_chain(i: kp.Value, dy: kp.Input, links: kp.Input, *, run: int) -> kp.Value:
    chain, column = divmod(i, dy.shape[1])
    return _chain_sum(dy, links, links[dy.shape[0] + chain], column, run)


def _find_firsts(group: kp.Group, ids: kp.Input, firsts: kp.Output) -> None:
    place = group.id * group.threads + group.thread
    row = ids.get(place, -1)
    with kp.when((row >= 0) & (row < firsts.size)):
        firsts.atomic_min(row, place)


def _sum_from_first(
    i: kp.Value, dy: kp.Input, ids: kp.Input, links: kp.Input, firsts: kp.Input
) -> kp.Value:
    place, column = divmod(i, dy.shape[1])
    is_first = firsts.get(ids[place], -1) == place
    return _chain_sum(dy, links, kp.where(is_first, place, ids.size), column, ids.size)


def _row_of_first(i: kp.Value, sums: kp.Input, firsts: kp.Input) -> kp.Value:
    row, column = divmod(i, sums.shape[1])
    return sums.get((firsts[row], column))


def _for_few_ids(plan: kp.Plan, dy: kp.Array, ids: kp.Array, rows: int) -> kp.Array:
    """Sum at each id's first place. Most rows have no id, and then cost no search and no loop."""
    threads = threads_for(plan, ids.size)
    firsts = plan.full(kr.Meta((rows,), kr.int32), ids.size)
    plan.group(_find_firsts, firsts, ids, groups=kp.ceil_div(ids.size, threads), threads=threads)
    links = plan.map(_link, kr.Meta((ids.size,), kr.int32), ids, rows=rows, run=ids.size)
    sums = plan.map(_sum_from_first, dy.meta, dy, ids, links, firsts)
    return plan.map(_row_of_first, plan.call.output, sums, firsts)


def _sum_runs(i: kp.Value, sums: kp.Input) -> kp.Value:
    total = kp.var(0.0)
    for part in kp.range(sums.shape[0]):
        total += sums[part, i]
    return total


@kp.plan(EmbeddingGrad)
def embedding_grad(plan: kp.Plan, dy: kp.Array, ids: kp.Array, *, rows: int) -> kp.Array:
    table = plan.call.output
    if not ids.size:
        return plan.full(table, 0.0)
    parts = max(1, min(_THREADS_WANTED // table.size, ids.size // _SHORTEST_RUN))
    if parts == 1 and rows >= 2 * ids.size:
        with plan.attempt():
            return _for_few_ids(plan, dy.reshape((ids.size, -1)), ids.reshape((-1,)), rows)
    run = kp.ceil_div(ids.size, parts)
    links = plan.map(_link, kr.Meta((ids.size + parts * rows,), kr.int32), ids, rows=rows, run=run)
    partial = table if parts == 1 else kr.Meta((parts, table.size), wide_dtype(table.dtype))
    sums: kp.Array = plan.map(_sum_chain, partial, dy.reshape((ids.size, -1)), links, run=run)
    return sums if parts == 1 else plan.map(_sum_runs, table, sums)
