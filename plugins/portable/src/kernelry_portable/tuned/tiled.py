"""The tiled product: a group computes a tile, and each thread a block of it in registers."""

from typing import NamedTuple

import kernelry_portable as kp
from kernelry_portable.tuned.operands import Operand, Product, Quad

WARP_ROWS, WARP_COLUMNS = 4, 8


class Tile(NamedTuple):
    """A group's results, the inner steps that it stages at a time, and each thread's results."""

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.thread_rows * self.thread_columns)

    def shared_bytes(self, product: Product) -> int:
        """The shared memory that a group needs."""
        return 8 * self.depth * (_pitch(product.a, self.rows) + _pitch(product.b, self.columns))


def _pitch(operand: Operand, extent: int) -> int:
    """The length of a panel's lines. Padding puts those that neighbours write in other banks."""
    return extent + 4 * operand.inner_major


class _Panel:
    """One operand's share of a tile, double-buffered in shared memory, a line an inner step.

    Every access is of a whole vector: WGSL lets a write to one component race with writes to the
    others, and it is slow in GLSL. So an inner-major operand is transposed as it is read, with
    neighbouring threads along the inner axis.
    """

    def __init__(self, operand: Operand, tile: Tile, extent: int) -> None:
        self._operand, self._tile, self._extent = operand, tile, extent
        self._pitch = _pitch(operand, extent)
        self._slot_size = tile.depth * self._pitch
        self._memory = kp.shared((2 * self._slot_size,))

    def attach(
        self, thread: kp.Value, source: kp.Input, batch: kp.Value, start: kp.Value, size: int
    ) -> None:
        """Share out the panel's vectors among the threads. Spare threads repeat a copy."""
        depth, across = self._tile.depth, self._extent // 4
        fast, slow = (depth, across) if self._operand.inner_major else (across, depth)
        self._copies = []
        for first in range(0, depth * across, self._tile.threads):
            near, far = thread % fast, (thread // fast + first // fast) % slow
            along, vector = (near, far) if self._operand.inner_major else (far, near)
            read = self._operand.reader(source, batch, start + vector * 4, size, along_inner=False)
            self._copies.append((read, along, along * self._pitch + vector * 4))

    def fetch(self, start: kp.Value, stop: int | None) -> list[Quad]:
        """Read this thread's vectors of the panel that begins at an inner coordinate."""
        return [read(start + along, stop) for read, along, _ in self._copies]

    def stage(self, slot: kp.Operand, fetched: list[Quad]) -> None:
        """Put what `fetch` gave into shared memory."""
        for (_, _, place), values in zip(self._copies, fetched, strict=True):
            self._memory.store4(slot * self._slot_size + place, values)

    def factors(
        self, slot: kp.Value, lane: kp.Value, count: int, along: kp.Value
    ) -> list[kp.Value]:
        """A thread's `count` elements of one line, which lie in runs of four."""
        base = slot * self._slot_size + lane * 4 + along * self._pitch
        offsets = range(0, self._extent, self._extent // count * 4)
        return [x for at in offsets for x in self._memory.load4(base + at)]


def tiled_product(
    group: kp.Group,
    a: kp.Input,
    b: kp.Input,
    result: kp.Output,
    *,
    product: Product,
    tile: Tile,
    steps: int,
    exact: bool,
) -> None:
    """Sum `steps` panels for one tile. `exact` says that the parts fill the inner axis evenly."""
    split, batch, tile_row, tile_column = group.ids
    first_row, first_column = tile_row * tile.rows, tile_column * tile.columns
    left, right = _Panel(product.a, tile, tile.rows), _Panel(product.b, tile, tile.columns)
    left.attach(group.thread, a, batch, first_row, product.rows)
    right.attach(group.thread, b, batch, first_column, product.columns)
    row_lane, column_lane = _lanes(group.thread, tile)
    sums = [[kp.var(0.0) for _ in range(tile.thread_columns)] for _ in range(tile.thread_rows)]
    start, stop = split * (steps * tile.depth), None if exact else product.inner

    for panel in (left, right):
        panel.stage(0, panel.fetch(start, stop))
    kp.barrier(shared_only=True)
    for step in kp.range(steps):
        slot = step & 1
        # The next panels are on their way from memory while these are multiplied.
        ahead = start + kp.minimum(step + 1, steps - 1) * tile.depth
        fetched = [panel.fetch(ahead, stop) for panel in (left, right)]
        for along in kp.range(tile.depth, unroll=True):
            xs = left.factors(slot, row_lane, tile.thread_rows, along)
            ys = right.factors(slot, column_lane, tile.thread_columns, along)
            # Going back and forth, each product shares a register with the one before.
            for number, (x, line) in enumerate(zip(xs, sums, strict=True)):
                for y, total in list(zip(ys, line, strict=True))[:: (-1) ** number]:
                    total.set(kp.fma(x, y, total))
        for panel, values in zip((left, right), fetched, strict=True):
            panel.stage(1 - slot, values)
        kp.barrier(shared_only=True)

    rows = _coordinates(first_row, row_lane, tile.rows, tile.thread_rows)
    columns = _coordinates(first_column, column_lane, tile.columns, tile.thread_columns)
    runs = "columns" if product.place is None and product.columns % 4 == 0 else product.runs
    height, width = (4 if runs == axis else 1 for axis in ("rows", "columns"))
    for m in range(0, tile.thread_rows, height):
        for n in range(0, tile.thread_columns, width):
            with kp.when((rows[m] < product.rows) & (columns[n] < product.columns)):
                totals = [total for line in sums[m : m + height] for total in line[n : n + width]]
                index = product.index(split, batch, rows[m], columns[n])
                if runs:
                    result.store4(index, totals)
                else:
                    result[index] = totals[0]


def _lanes(thread: kp.Value, tile: Tile) -> tuple[kp.Value, kp.Value]:
    """A thread's place down and across the tile. A warp covers a block, so it reads little."""
    warps_across = tile.columns // tile.thread_columns // WARP_COLUMNS
    warp, lane = divmod(thread, WARP_ROWS * WARP_COLUMNS)
    return (
        warp // warps_across * WARP_ROWS + lane // WARP_COLUMNS,
        warp % warps_across * WARP_COLUMNS + lane % WARP_COLUMNS,
    )


def _coordinates(first: kp.Value, lane: kp.Value, extent: int, count: int) -> list[kp.Value]:
    start = first + lane * 4
    return [start + (n // 4 * (extent // count * 4) + n % 4) for n in range(count)]
