"""The product of many rows with a matrix that is decoded on its way to the tiles."""

from typing import NamedTuple

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.linear import Sizes
from kernelry_fused.portable.decoding import Storage

# A thread stages this many neighbours of an operand.
_RUN = 8
_MOST_SPLITS = 8
_MOST_DECODED = 2**27


class Tiling(NamedTuple):
    """A group's tile, and how the work is arranged.

    Attributes:
        splits: The parts of the inner axis, which have groups of their own.
        ways: The products in a step. They take turns along the inner axis, so that a thread stages
            neighbouring runs of weights and decodes their scale once.
        decodes_first: Whether the weights become a temporary of floats.
    """

    rows: int
    columns: int
    depth: int
    splits: int = 1
    ways: int = 1
    decodes_first: bool = False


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
    """As measured on Hopper."""
    backend, transpose = plan.backend, plan.call.attrs["transpose"]
    rows = next(n for n in (16, 32, 64, 128) if n >= min(sizes.rows, 128))
    has_cores, units = plan.has_matrix_cores(dtype), plan.limits.compute_units
    ways = 2 if storage.format and transpose else 1
    if not isinstance(backend, kp.ShaderBackend) or backend.emulated:
        tiling, units = Tiling(32, 32, 32, ways=ways), min(units, 2)
    elif not has_cores:
        tiling = Tiling(rows, 128, 16) if rows == 128 else Tiling(rows, 64, 32)
    elif rows < 64:
        tiling = Tiling(rows, 64, 128, ways=ways)
    elif any(each.widest for each in backend.dialect.fragments):
        # Wide instructions outrun the decoding, and one group keeps a unit busy with them.
        tiling, units = Tiling(rows, 128, 64, decodes_first=sizes.rows > 256), units // 2
    else:
        tiling = Tiling(rows, rows, 64, ways=ways, decodes_first=not transpose and sizes.rows > 256)
    groups = kp.ceil_div(sizes.rows, tiling.rows) * kp.ceil_div(sizes.columns, tiling.columns)
    wanted = units * (2 if tiling.rows * tiling.columns > 64**2 else 4)
    least_part = 1024 if sizes.rows > 128 else 256
    splits = int(max(1, min(wanted // groups, sizes.inner // least_part, _MOST_SPLITS)))
    can_decode = storage.format is not None and sizes.inner * sizes.columns <= _MOST_DECODED
    return tiling._replace(splits=splits, decodes_first=tiling.decodes_first and can_decode)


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
        storage=storage,
        transpose=plan.call.attrs["transpose"],
        tiling=tiling,
        steps=steps,
    )
    return parts if count == 1 else plan.map(_add_up, result, parts, count=count)
