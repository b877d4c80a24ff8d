"""The gradient of an embedding, and rotary positions."""

import kernelry as kr
import kernelry_portable as kp
from kernelry_nn.kernels.embedding import EmbeddingGrad, RotaryEmbedding, rotary_frequencies

# A small table alone gives too few threads, so the ids are cut into runs that are summed apart.
_THREADS_WANTED = 1 << 20
_SHORTEST_RUN = 128


def _find_span(i: kp.Value, ids: kp.Input, *, rows: int, run: int) -> tuple[kp.Value, kp.Value]:
    """Where in its run a row is first named, and one past where last: most rows never are."""
    part, row = divmod(i, rows)
    start, stop = kp.var(ids.size), kp.var(0)
    for offset in kp.range(run):
        place = part * run + offset
        with kp.when(ids.get(place, -1) == row):
            start.set(kp.minimum(start, place))
            stop.set(place + 1)
    return start, stop


def _sum_span(
    i: kp.Value,
    dy: kp.Input,
    ids: kp.Input,
    starts: kp.Input,
    stops: kp.Input,
    *,
    rows: int,
    run: int,
) -> kp.Value:
    span, column = divmod(i, dy.shape[1])
    total = kp.var(0.0)
    for place in kp.range(starts[span], stops[span], limit=run):
        with kp.when(ids[place] == span % rows):
            total += dy[place, column]
    return total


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
    sizes = {"rows": rows, "run": kp.ceil_div(ids.size, parts)}
    spans = plan.map(_find_span, (kr.Meta((parts, rows), kr.int32),) * 2, ids, **sizes)
    partial = table if parts == 1 else kr.Meta((parts, table.size), kr.float32)
    sums: kp.Array = plan.map(_sum_span, partial, dy.reshape((ids.size, -1)), ids, *spans, **sizes)
    return sums if parts == 1 else plan.map(_sum_runs, table, sums)


def _rotate(
    i: kp.Value, x: kp.Input, offset: kp.Input | None, frequencies: kp.Input, *, heads: int
) -> kp.Value:
    _, position, head, column = kp.unravel(i, x.shape)
    half = frequencies.size
    if offset is not None:
        position = position + offset[0]
    angle = position.astype(kp.float32) * frequencies[column % half]
    partner = x[kp.where(column < half, i + half, i - half)]
    turned = x[i] * kp.cos(angle) + kp.where(column < half, -partner, partner) * kp.sin(angle)
    return kp.where(head < heads, turned, x[i])


@kp.plan(RotaryEmbedding)
def rotary_embedding(
    plan: kp.Plan, x: kp.Array, offset: kp.Array | None, *, heads: int
) -> kp.Array:
    frequencies = plan.constant(rotary_frequencies(plan.call))
    y: kp.Array = plan.map(_rotate, x.meta, x, offset, frequencies, heads=heads)
    return y
