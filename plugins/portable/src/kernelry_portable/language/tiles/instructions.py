"""Traces a dialect's matrix instructions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

from kernelry_portable.language.groups import barrier
from kernelry_portable.language.ir import FLOAT32, DType, Node, Shape
from kernelry_portable.language.memory import Output
from kernelry_portable.language.tiles.elements import Held
from kernelry_portable.language.tiles.fragments import Fragments
from kernelry_portable.language.tiles.layouts import Layout, Place, from_bits, sums_of, thread_id
from kernelry_portable.language.tiles.panels import ORDERS, Panel, Scratch, instruction, pack
from kernelry_portable.language.values import Operand, Value, value

#: A subgroup's fragments of a tile, by the offsets of their first elements.
Blocks: TypeAlias = dict[tuple[int, int], Node]
#: The fragments of both operands for one inner step, by the offsets of their rows or columns.
Pair: TypeAlias = tuple[dict[int, Node], dict[int, Node]]


class MatrixCores:
    """Traces the matrix instructions of one layout."""

    def __init__(self, layout: Layout, fragments: Fragments, scratch: Scratch) -> None:
        self._layout, self._fragments, self._scratch = layout, fragments, scratch
        self._lane_bits = fragments.threads.bit_length() - 1
        self._elements = sums_of(layout.elements)

    def zeros(self, shape: Shape) -> Blocks:
        return {at: self._emit("matrix_zeros") for at in self._corners(shape)}

    def from_elements(self, shape: Shape, held: Held) -> Blocks:
        """Return the sums that hold these elements; the layout must be known."""
        return {
            (i, j): self._emit("matrix_sums", *(held[i + y, j + x] for y, x in self._elements))
            for i, j in self._corners(shape)
        }

    def to_operands(self, shape: Shape, held: Held, dtype: DType) -> Blocks:
        """Return the fragments of a first operand that has these elements."""
        offsets, blocks = sums_of(self._fragments.operand_elements or self._layout.elements), {}
        for i, j in self._corners(shape):
            words = [Value(held[i + down, j + across]) for down, across in offsets]
            if dtype.itemsize == 2:
                words = [pack(*pair, dtype) for pair in zip(words[::2], words[1::2], strict=True)]
            blocks[i, j] = self._emit("matrix_a", *words)
        return blocks

    def to_elements(self, sums: Blocks) -> Held:
        held: Held = {}
        for (i, j), fragment in sums.items():
            found = self._unload(fragment) if self._fragments.is_opaque else self._take(fragment)
            offsets = ((i + down, j + across) for down, across in self._elements)
            held |= zip(offsets, found, strict=True)
        return held

    def operands(self, a: Panel | Blocks, b: Panel, shape: Shape, along: int) -> Pair:
        """Return the fragments for one inner step of a product of this shape."""
        rows, columns = (range(0, size, self._layout.span(axis)) for axis, size in enumerate(shape))
        row, column = (self._layout.first(axis, self._lane_bits) for axis in range(2))
        if isinstance(a, Panel):
            xs = {i: self._load("matrix_load_a", a, row + i, along) for i in rows}
        else:
            xs = {i: a[i, along] for i in rows}
        return xs, {j: self._load("matrix_load_b", b, along, column + j) for j in columns}

    def multiply(self, sums: Blocks, operands: Pair) -> None:
        for (i, j), fragment in sums.items():
            self._emit("matrix_multiply", fragment, operands[0][i], operands[1][j])

    def assign(self, old: Pair, new: Pair) -> None:
        for targets, sources in zip(old, new, strict=True):
            for at, target in targets.items():
                self._emit("matrix_assign", target, sources[at])

    def _corners(self, shape: Shape) -> Iterator[tuple[int, int]]:
        down, across = (range(0, size, self._layout.span(axis)) for axis, size in enumerate(shape))
        return itertools.product(down, across)

    def _load(self, op: str, panel: Panel, row: Operand, column: Operand) -> Node:
        index, order = panel.index(Place(value(row), value(column))), ORDERS[panel.axis]
        return self._emit(op, index, panel.pitch, memory=panel.array.memory, order=order)

    def _take(self, fragment: Node) -> list[Node]:
        nodes = [self._emit("matrix_element", fragment, k) for k in range(len(self._elements))]
        for node in nodes:
            node.dtype = FLOAT32
        return nodes

    def _unload(self, fragment: Node) -> list[Node]:
        fragments, lanes = self._fragments, self._layout.lanes[: self._lane_bits]
        size, pitch = fragments.rows * fragments.columns, fragments.columns
        array: Output = self._scratch.array(
            FLOAT32, size * self._layout.threads // fragments.threads
        )
        start = thread_id() // fragments.threads * size
        barrier(shared_only=True)
        self._emit("matrix_store", fragment, start, pitch, memory=array.memory)
        barrier(shared_only=True)
        first = start + from_bits({bit: i * pitch + j for bit, (i, j) in enumerate(lanes)})
        return [array[first + i * pitch + j].node for i, j in self._elements]

    def _emit(self, op: str, *operands: Operand | Node, **fields: Any) -> Node:
        names = ("dtype", "rows", "columns", "depth")
        return instruction(
            op, *operands, **fields, **{n: getattr(self._fragments, n) for n in names}
        )
