"""Lowers products to wide instructions, which read shared memory and run beside the threads.

Nothing waits for a product until its elements are needed, so what the author wrote in between,
such as another product or a softmax, overlaps with it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kernelry_portable.language.builder import current
from kernelry_portable.language.ir import FLOAT32, LANES, Node, Shape
from kernelry_portable.language.tiles.elements import Held
from kernelry_portable.language.tiles.fragments import Fragments
from kernelry_portable.language.tiles.layouts import Layout, Place, sums_of
from kernelry_portable.language.tiles.panels import ORDERS, Panel, instruction, pack
from kernelry_portable.language.values import Operand, Value, value


class _Strip(NamedTuple):
    """The sums of one instruction: fragments side by side, from an offset in the tile."""

    row: int
    column: int
    width: int
    sums: Node


class Running(Held):
    """The elements of a product that may be under way. To ask for one is to wait for them."""

    def __init__(self, finish: Callable[[], Held]) -> None:
        self._finish = finish

    def __getitem__(self, at: tuple[int, int]) -> Node:
        self.wait()
        return super().__getitem__(at)

    def wait(self) -> None:
        # A wait inside a branch does not count after it.
        if not self or not current().is_visible(next(iter(self.values()))):
            self.update(self._finish())


class WideCores:
    """Traces the wide instructions of one layout."""

    def __init__(self, layout: Layout, fragments: Fragments, residents: int) -> None:
        self._layout, self._fragments, self._residents = layout, fragments, residents
        self._elements = sums_of(layout.elements)
        self._running: list[Running] = []
        self._started = 0

    def start(self, shape: Shape, a: Panel | Held, b: Panel, initial: Held | None) -> Running:
        """Start `initial + a @ b`."""
        steps = range(0, b.shape[0], self._fragments.depth)
        strips = [self._strip(*each, initial) for each in self._corners(shape)]
        rows = dict.fromkeys(strip.row for strip in strips)
        firsts = {(i, along): self._first(a, b, i, along) for i in rows for along in steps}
        kind, order = ("wide", ORDERS[a.axis]) if isinstance(a, Panel) else ("held", "rows")
        self._emit("matrix_begin", residents=self._residents)
        for along in steps:
            for i, j, width, sums in strips:
                operands = firsts[i, along], self._describe("matrix_load_b", b, along, j)
                adds = int(initial is not None or along > 0)
                form = {"a_order": order, "b_order": ORDERS[b.axis], "adds": adds}
                self._emit("matrix_multiply", sums, *operands, kind=kind, width=width, **form)
        self._emit("matrix_end")
        self._started += 1
        number = self._started
        self._running.append(Running(lambda: self._finish(strips, self._started - number)))
        return self._running[-1]

    def drain(self) -> None:
        """Wait for all products, after which their operands may be overwritten."""
        for each in self._running:
            each.wait()
        self._running.clear()

    def _corners(self, shape: Shape) -> Iterator[tuple[int, int, int]]:
        """Yield the offsets and the width of each instruction; widths are powers of two."""
        for row in range(0, shape[0], self._layout.span(0)):
            column = 0
            while left := shape[1] - column:
                width = min(self._fragments.widest, 1 << left.bit_length() - 1)
                yield row, column, width
                column += width

    def _offsets(self, row: int, column: int, width: int) -> list[tuple[int, int]]:
        starts = range(column, column + width, self._fragments.columns)
        return [(row + down, j + across) for j in starts for down, across in self._elements]

    def _strip(self, row: int, column: int, width: int, initial: Held | None) -> _Strip:
        offsets = self._offsets(row, column, width)
        elements = (value(0, FLOAT32) if initial is None else initial[at] for at in offsets)
        return _Strip(row, column, width, self._emit("matrix_sums", *elements, width=width))

    def _first(self, a: Panel | Held, b: Panel, row: int, along: int) -> Node:
        if isinstance(a, Panel):
            own = self._layout.first(0, self._fragments.threads.bit_length() - 1)
            return self._describe("matrix_load_a", a, own + row, along)
        elements = [Value(a[at]) for at in self._offsets(row, along, self._fragments.depth)]
        pairs = zip(elements[::2], elements[1::2], strict=True)
        return self._emit("matrix_a", *(pack(*pair, b.form.dtype) for pair in pairs))

    def _describe(self, op: str, panel: Panel, row: Operand, column: Operand) -> Node:
        corner = panel.unswizzled(Place(value(row), value(column)))
        steps = (each // LANES for each in (corner, panel.pitch, panel.block_words))
        return self._emit(op, *steps, memory=panel.array.memory, order=ORDERS[panel.axis])

    def _finish(self, strips: list[_Strip], later: int) -> Held:
        held: Held = {}
        for row, column, width, sums in strips:
            self._emit("matrix_finish", sums, later, width=width)
            for number, at in enumerate(self._offsets(row, column, width)):
                held[at] = self._emit("matrix_element", sums, number)
                held[at].dtype = FLOAT32
        return held

    def _emit(self, op: str, *operands: Operand | Node, kind: str = "wide", **fields: Any) -> Node:
        return instruction(op, *operands, kind=kind, dtype=self._fragments.dtype, **fields)
