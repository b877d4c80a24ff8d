"""The product of many rows with a matrix that is decoded on its way to the tiles."""

from typing import NamedTuple

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.linear import Sizes
from kernelry_fused.portable.decoding import Storage

# A thread stages this many neighbours of an operand.
_RUN = 8


class Tiling(NamedTuple):
    """A group's tile, the parts of the inner axis, and whether the weights are decoded first."""

    rows: int
    columns: int
    depth: int
    splits: int = 1
    decodes_first: bool = False
    threads: int | None = None
    ways: int = 1


def _spread(at: kp.Value, ways: int) -> kp.Value:
    return at if ways == 1 else at // _RUN * ways * _RUN + at % _RUN


def _product(
    group: kp.Group,
    x: kp.Input,
    weights: kp.Input,
    y: kp.Output,
    *,
    storage: Storage,
    transpose: bool,
    tiling: Tiling,
    steps: int,
) -> None:
    # Groups that run at once share their weights, which are then read from memory once.
    part, across, down = group.ids
    rows = down * tiling.rows + kp.rows(tiling.rows)
    columns = across * tiling.columns + kp.columns(tiling.columns)
    total, depth = kp.var(0.0), tiling.depth // tiling.ways
    for step in kp.range(steps):
        first = (part * steps + step) * tiling.depth
        starts, along = (first + _spread(at(depth), tiling.ways) for at in (kp.rows, kp.columns))
        wanted = (starts < x.shape[1]) & (columns < y.shape[2])
        for shift in range(0, tiling.ways * _RUN, _RUN):
            place = (columns, starts + shift) if transpose else (starts + shift, columns)
            right = storage.weight(weights, *place, wanted)
            total += kp.dot(x.get((rows, along + shift)), right, x.dtype)
    y.put((part, rows, columns), total)


def _copy(i: kp.Value, x: kp.Input) -> kp.Value:
    return x[i]


def _decode(i: kp.Value, weights: kp.Input, *, storage: Storage) -> kp.Value:
    return storage.weight(weights, *divmod(i, storage.width))


def _add_up(i: kp.Value, parts: kp.Input, *, count: int, out: kr.Meta) -> kp.Value:
    return sum((parts[n * out.size + i] for n in range(1, count)), parts[i])


def choose_tiling(plan: kp.Plan, sizes: Sizes, storage: Storage, dtype: kr.DType) -> Tiling:
    if plan.backend is None or plan.backend.emulated:
        return Tiling(32, 32, 32)
    rows = next(n for n in (16, 32, 64, 128) if n >= min(sizes.rows, 128))
    if not plan.has_matrix_cores(dtype):
        tiling = Tiling(min(rows, 64), 64, 32)
    else:
        tiling = Tiling(rows, 64, 128) if rows < 64 else Tiling(rows, 128, 64)
    groups = kp.ceil_div(sizes.rows, tiling.rows) * kp.ceil_div(sizes.columns, tiling.columns)
    wanted = plan.limits.compute_units * (4 if rows < 64 else 1)
    splits = int(max(1, min(wanted // groups, sizes.inner // 256, 8)))
    is_worth = sizes.rows > 256 and sizes.inner * sizes.columns <= 2**27
    if storage.format is None or is_worth or not plan.call.attrs["transpose"]:
        return tiling._replace(splits=splits, decodes_first=is_worth and storage.format is not None)
    return tiling._replace(splits=splits, ways=tiling.depth // 32)


def in_tiles(
    plan: kp.Plan, x: kp.Array, weights: kp.Array, storage: Storage, dtype: kr.DType, tiling: Tiling
) -> kp.Array:
    """Launches the product of the plan's call, on operands that are rounded to `dtype`."""
    rows, inner, columns = kp.dynamic(plan.call.facts)
    result = kr.Meta((rows, columns), x.dtype)
    if x.dtype != dtype:
        x = plan.map(_copy, kr.Meta(x.shape, dtype), x)
    if tiling.decodes_first:
        decoded = kr.Meta((weights.shape[0], storage.width), dtype)
        weights = plan.map(_decode, decoded, weights, storage=storage)
        storage = Storage(None, storage.width)
    steps = kp.ceil_div(inner, tiling.depth * tiling.splits)
    count = int(kp.ceil_div(inner, tiling.depth * steps))
    parts: kp.Array = plan.tiles(
        _product,
        kr.Meta((count, rows, columns), result.dtype if count == 1 else kr.float32),
        x,
        weights,
        groups=(count, kp.ceil_div(columns, tiling.columns), kp.ceil_div(rows, tiling.rows)),
        threads=tiling.threads,
        storage=storage,
        transpose=plan.call.attrs["transpose"],
        tiling=tiling,
        steps=steps,
    )
    return parts if count == 1 else plan.map(_add_up, result, parts, count=count)
