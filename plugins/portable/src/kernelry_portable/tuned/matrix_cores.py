"""The matrix product in tiles, for devices with matrix instructions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import kernelry as kr
import kernelry_portable as kp
from kernelry_portable.kernels.staging import combine_runs
from kernelry_portable.runtime.rates import UNIT, Rates, full_units
from kernelry_portable.tuned.planning import (
    LEAST_WORK,
    MOST_RESULTS_A_THREAD,
    has_many_registers,
    rates_for,
)

# How much faster than plain arithmetic the largest tiles are taken to be.
_GAIN = 6
# What the start and the end of a tile cost, in inner steps.
_OVERHEAD = 100
# A small group that has a compute unit to itself leaves it idle at each barrier.
_ALONE = 0.75
# The seconds that a group waits for a trip's operands, and how many groups a unit has waiting.
_LATENCY, _RESIDENTS = 6e-7, 4
_LEAST_SIDE = 8
# By a matrix this large, plain arithmetic keeps up with memory only for fewer rows than these.
_LARGE_MATRIX, _LEAST_ROWS = 1 << 22, 3
# How many tiles down the groups go before they move across.
_BAND = 8


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int


TILES = (
    *(Tile(128, 128, 64), Tile(128, 128, 32), Tile(128, 256, 32)),
    *(Tile(128, 64, 64), Tile(64, 128, 64), Tile(64, 64, 64), Tile(64, 64, 32)),
    *(Tile(32, 128, 64), Tile(32, 64, 128), Tile(128, 32, 64)),
    *(Tile(16, 64, 128), Tile(16, 64, 256), Tile(64, 16, 128)),
)
SOFTWARE_TILE = Tile(32, 32, 16)

#: From an operand, a member of the batch, rows and columns to that tile; 0 past the inner axis.
Load: TypeAlias = Callable[[kp.Input, kp.Value, kp.Value, kp.Value], kp.Value]
#: From a member of the batch, a row and a column to the flat index of that result.
Place: TypeAlias = Callable[[kp.Value, kp.Value, kp.Value], kp.Value]


class Matrices(NamedTuple):
    """An operand: which of its matrices serves a member of the batch, and how they are stored."""

    member: Callable[[kp.Value], kp.Operand]
    is_transposed: bool

    def load(self, x: kp.Input, batch: kp.Value, rows: kp.Value, columns: kp.Value) -> kp.Value:
        line, along = (columns, rows) if self.is_transposed else (rows, columns)
        is_inside = (line < x.shape[1]) & (along < x.shape[2])
        return x.get((self.member(batch), line, along), where=is_inside)


def _product(
    group: kp.Group,
    a: kp.Input,
    b: kp.Input,
    result: kp.Output,
    *,
    loads: Sequence[Load],
    place: Place | None,
    tile: Tile,
    steps: int,
) -> None:
    part, batch, down, across = group.ids
    # Groups that run at once make up a square, and find more of their operands in the cache.
    top, counts = down // _BAND * _BAND, [*map(kp.ceil_div, result.shape[2:], tile[:2])]
    across, down = divmod((down % _BAND) * counts[1] + across, kp.clip(counts[0] - top, 1, _BAND))
    down, across = (
        kp.minimum(at, n - 1) for at, n in zip((top + down, across), counts, strict=True)
    )
    rows = down * tile.rows + kp.rows(tile.rows)
    columns = across * tile.columns + kp.columns(tile.columns)
    total = kp.var(0.0)
    for step in kp.range(steps):
        first = (part * steps + step) * tile.depth
        left = loads[0](a, batch, rows, first + kp.columns(tile.depth))
        right = loads[1](b, batch, first + kp.rows(tile.depth), columns)
        total += kp.dot(left, right, a.dtype)
    is_inside = (rows < result.shape[2]) & (columns < result.shape[3])
    index = batch, rows, columns
    within = place(*index) if place else kp.ravel(index, result.shape[1:])
    result.put(part * result.strides[0] + within, total, where=is_inside)


def suits_tiles(batch: int, rows: int, inner: int, columns: int) -> bool:
    """Whether a product is large enough. A thin one is bound by memory, and has its own kernel."""
    least_rows = _LEAST_ROWS if inner * columns >= _LARGE_MATRIX else _LEAST_SIDE
    is_thin = rows < least_rows or min(inner, columns) < _LEAST_SIDE
    return not is_thin and batch * rows * inner * columns >= LEAST_WORK


def plan_in_tiles(
    plan: kp.Plan,
    operands: Sequence[kp.Array],
    loads: Sequence[Load],
    sizes: Sequence[int],
    place: Place | None = None,
) -> kp.Array:
    """Launch `batch` products of [rows, inner] by [inner, columns], which are the `sizes`."""
    batch, rows, inner, columns = plain = kp.static(tuple(sizes))
    if not suits_tiles(batch, max(rows, _LEAST_ROWS), inner, columns):
        raise kr.Declined("the matrices are too small or too thin for tiles")
    dtype, backend = operands[0].dtype, plan.backend
    has_cores = plan.has_matrix_cores(dtype) and not (backend and backend.emulated)
    rates = rates_for(plan)
    estimate = functools.partial(_estimate, plain, rates, full_units(rates, plan.limits))
    counts = kp.split_counts(inner, least_part=256)

    def fits(tile: Tile) -> bool:
        line_bytes = tile.depth * dtype.itemsize + 16
        return (tile.rows + tile.columns) * line_bytes <= plan.limits.shared_bytes

    choices = [
        min(((tile, count) for count in counts), key=estimate)
        for tile in [each for each in TILES if has_cores and fits(each)] or [SOFTWARE_TILE]
    ]

    def launch(onto: kp.Plan, choice: tuple[Tile, int]) -> kp.Array:
        tile, splits = choice
        steps = kp.ceil_div(sizes[2], tile.depth * splits)
        parts = kp.ceil_div(inner, tile.depth * int(steps))
        shape = (parts, batch, rows, columns)
        tiles = kp.ceil_div(rows, tile.rows), kp.ceil_div(columns, tile.columns)
        partials = onto.tiles(
            _product,
            kr.Meta(shape, dtype if parts == 1 else kr.float32),
            *(_aligned(onto, each) for each in operands),
            groups=kp.dynamic((parts, batch, *tiles)),
            threads=_threads(plan, tile),
            loads=loads,
            place=place,
            tile=tile,
            steps=steps,
        )
        whole = kr.Meta(shape[1:], dtype)
        return partials if parts == 1 else combine_runs(onto, partials.reshape((parts, -1)), whole)

    key = "tiles", plan.call.kernel, dtype.name, plain, dict(plan.call.attrs)
    return launch(plan, plan.rank(key, choices, launch, estimate)[0])


def _threads(plan: kp.Plan, tile: Tile) -> int | None:
    """More threads than a tile would get, where each has few registers."""
    needed = tile.rows * tile.columns // MOST_RESULTS_A_THREAD
    return needed if needed > 128 and not has_many_registers(plan) else None


def _aligned(plan: kp.Plan, x: kp.Array) -> kp.Array:
    """Lengthen the lines with zeros to a multiple of 16 bytes, in which tiles are then copied."""
    *lines, length = x.shape
    spare = -length % (16 // x.dtype.itemsize)
    return plan.map(_padded, kr.Meta((*lines, length + spare), x.dtype), x) if spare else x


def _padded(i: kp.Value, x: kp.Input, *, out: kr.Meta) -> kp.Value:
    line, along = divmod(i, out.shape[-1])
    return x.get(line * x.shape[-1] + along, where=along < x.shape[-1])


def _estimate(sizes: Sequence[int], rates: Rates, units: int, choice: tuple[Tile, int]) -> float:
    (batch, rows, inner, columns), (tile, splits) = sizes, choice
    groups = batch * splits * math.ceil(rows / tile.rows) * math.ceil(columns / tile.columns)
    trips = math.ceil(inner / splits / tile.depth)
    # A smaller tile loads more for each product, and a shallower one meets more barriers.
    loads = max(1.0, 64 / tile.rows + 64 / tile.columns)
    speed = _GAIN / (0.4 + 0.6 * loads) * (1.0 if tile.depth > 32 else 0.92)
    if groups <= units and tile.rows * tile.columns <= 128**2:
        speed *= _ALONE
    products = tile.rows * tile.columns * (trips * tile.depth + _OVERHEAD)
    rounds: float = math.ceil(groups / units)
    if rounds > 2 and rounds % 2 and loads == 1:
        rounds += 0.5  # A unit runs two large tiles at once, and the last of them alone.
    computing = rounds * products * units / (rates.products * speed)
    waiting = math.ceil(groups / units / _RESIDENTS) * trips * _LATENCY
    reading = 2 * batch * (rows + columns) * inner / rates.bytes
    adding = kp.split_seconds(batch * rows * columns, splits, rates.bytes / UNIT.bytes)
    # These overlap, though not wholly.
    return float(sum(each**4 for each in (computing, waiting, reading)) ** 0.25 + adding)
