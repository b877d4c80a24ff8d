"""Traces a node of a tile kernel again, for one element.

Indices come out in their normal form, which shows where neighbours share a vector and a mask.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from typing import TypeAlias

from kernelry_portable.language import arithmetic, integers, packing
from kernelry_portable.language.builder import current
from kernelry_portable.language.groups import launch_id
from kernelry_portable.language.ir import BOOL, INT32, LANES, SCALAR, UINT32, Node, Shape
from kernelry_portable.language.memory import Input
from kernelry_portable.language.tiles.layouts import Layout, Place
from kernelry_portable.language.values import Value, value

#: A thread's elements of a tile in the kernel's layout, by their offsets.
Held: TypeAlias = dict[tuple[int, int], Node]

# The elements of 16 bits in one 16-byte access.
ALIGNMENT = 8
_LINEAR = ("add", "subtract", "multiply", "negate", "assume", "bitcast")


class Elements:
    """What the nodes of a tile kernel have become so far.

    Attributes:
        known: The nodes that are one value for the whole group.
        held: The tiles that are in registers.
        stored: For a tile that lies in shared memory, what reads an element.
        wanted: Where it is false, nothing is loaded.
    """

    def __init__(self, groups: int, aligning: Container[Node]) -> None:
        self.known: dict[Node, Node] = {}
        self.held: dict[Node, Held] = {}
        self.stored: dict[Node, Callable[[Place], Value]] = {}
        self.wanted = value(True)
        self._groups, self._aligning = groups, aligning
        self._computed: dict[tuple[Node, Node | None, Node | None], Node] = {}
        self._vectors: dict[tuple[Input, Node, Node], tuple[Value, ...]] = {}
        self._orders: dict[Node, list[Node]] = {}

    def ahead(self, loop: Node, counter: Value, wanted: Value) -> Elements:
        """Return the elements of another trip of a loop, whose body is yet to be lowered."""
        twin = Elements(self._groups, self._aligning)
        twin.known, twin.stored = {**self.known, loop: counter.node}, self.stored
        twin.wanted = wanted
        return twin

    def at(self, node: Node, place: Place) -> Value:
        """Return an element of a tile. It is computed here, unless it is at hand."""
        builder = current()
        for each in self.sources(node):
            key = _key(each, place)
            if key not in self._computed or not builder.is_visible(self._computed[key]):
                with builder.fast(each.is_fast):
                    self._computed[key] = self._compute(each, place)
        return Value(self._find(node, place))

    def in_layout(self, node: Node, layout: Layout, shape: Shape) -> Held:
        """Return the thread's elements of a tile that is broadcast to a shape."""
        return {at: self.at(node, place).node for at, place in layout.places(shape).items()}

    def sources(self, node: Node) -> list[Node]:
        """Return the nodes that have to be computed for an element of this one, in order."""
        if node not in self._orders:
            found, pending = set(), [node]
            while pending:
                each = pending.pop()
                if each.block and not (each in found or each in self.known or each in self.held):
                    found.add(each)
                    pending += () if each.op == "tile_transpose" else each.args
            self._orders[node] = sorted(found, key=lambda each: each.serial)
        return [each for each in self._orders[node] if each not in self.held]

    def fastest_axis(self, index: Node) -> int:
        """Return the axis along which the elements at these indices lie closest together."""
        corner = Place(*(launch_id("thread", current().threads or 1) * ALIGNMENT,) * 2)
        neighbours = Place(corner.row + 1, corner.column), Place(corner.row, corner.column + 1)
        # Not by subtraction, which gives up on the long sums that index an image's patches.
        (atoms, start), *forms = (
            integers.form(self.at(index, x).node) for x in (corner, *neighbours)
        )
        down, across = (
            abs(offset - start) if terms == atoms and size > 1 else math.inf
            for (terms, offset), size in zip(forms, index.shape, strict=True)
        )
        return 0 if down <= 1 < across or index.shape[1] == 1 else 1

    def _find(self, node: Node, place: Place) -> Node:
        if node in self.known:
            return self.known[node]
        if node in self.held:
            return self.held[node][place.offsets(node.shape)]
        return (
            self._computed[_key(node, place)] if node.block else _leaf(node, node in self._aligning)
        )

    def _compute(self, node: Node, place: Place) -> Node:
        if node in self.stored:
            row, column = (
                at if n > 1 else value(0) for at, n in zip(place, node.shape, strict=True)
            )
            return self.stored[node](Place(row, column)).node
        if node.op == "tile_transpose":
            return self.at(node.args[0], place.flipped()).node
        if node.op == "tile_index":
            return place[node.shape[1] > 1].node
        if node.op == "group":
            return launch_id("group", self._groups).node
        operands = [self._find(arg, place) for arg in node.args]
        if node.op == "tile_spread":
            return operands[0]
        if node.op not in ("tile_read", "load"):
            return _retrace(node, operands)
        mask = self.wanted & (Value(operands[1]) if operands[1:] else True)
        before = len(current().blocks[-1].nodes)
        element = self._read(node, Value(operands[0]), mask).node
        for made in current().blocks[-1].nodes[before:] if node.location else ():
            made.location = node.location
        return element

    def _read(self, node: Node, index: Value, mask: Value) -> Value:
        builder, source = current(), node.detail
        if node.op == "load":
            return packing.load(source, index, None if is_true(mask) else mask, 1)[0]
        lane = lane_of(index)
        if lane is None or node.shape == SCALAR or source.memory.role == "output":
            element: Value = source.get(index, where=mask)
            return element
        key = source, (index - lane).node, mask.node
        vector = self._vectors.get(key)
        if vector is None or not all(builder.is_visible(each.node) for each in vector):
            vector = self._vectors[key] = source.load4(index - lane, where=mask)
        return vector[lane]


def aligning(nodes: Sequence[Node]) -> set[Node]:
    """Return the values on whose factors the alignment of a tile's indices may depend."""
    found: set[Node] = set()
    for node in reversed(nodes):
        is_aligned = node.op == "multiply" and any(
            arg.op == "constant" and arg.detail % ALIGNMENT == 0 for arg in node.args
        )
        if node in found and node.op == "loop":
            found.update(node.args[::2])
        elif node.shape != SCALAR or (node in found and node.op in _LINEAR and not is_aligned):
            found.update(node.args)
    return found


def is_true(condition: Value) -> bool:
    return arithmetic.is_constant(condition.node, True)


def lane_of(index: Value, width: int = LANES) -> int | None:
    """Return an index's place in its aligned vector, if that is the same for all threads."""
    terms, offset = integers.form(index.node)
    return offset % width if all(k % width == 0 for k in terms.values()) else None


def _key(node: Node, place: Place) -> tuple[Node, Node | None, Node | None]:
    rows, columns = node.shape
    return node, place.row.node if rows > 1 else None, place.column.node if columns > 1 else None


def _leaf(node: Node, aligns: bool) -> Node:
    builder = current()
    assert node.dtype is not None
    if node.op == "constant":
        return builder.constant(node.detail, node.dtype)
    if node.dtype != INT32 or not aligns:
        return builder.leaf("argument", node.dtype, node.detail, node)
    # Showing a size's factor lets indices prove their alignment, at the cost of a program for each.
    factor = next(each for each in (ALIGNMENT, LANES, 1) if node.detail % each == 0)
    return integers.scale(builder.leaf("argument", INT32, node.detail // factor, node), factor)


def _retrace(node: Node, operands: list[Node]) -> Node:
    builder, op, dtype = current(), node.op, node.dtype
    assert dtype is not None
    if op == "select" and operands[0].op == "constant":
        return arithmetic.select(*operands)
    if dtype == BOOL and op in _ON_BOOLS:
        if op == "and" and (within := _as_range(*operands) or _as_range(*operands[::-1])):
            return within
        return _ON_BOOLS[op](*operands)
    if op == "less" and operands[0].dtype == UINT32:
        signed = [arithmetic.bitcast(each, INT32) for each in operands]
        if operands[0].op == "bitcast" and signed[0] is operands[0].args[0] and signed[1].low >= 0:
            return integers.is_within(_floored(*signed), signed[1])
    if operands and all(each.dtype == INT32 for each in operands):
        simpler = _on_integers(node, *operands)
        if simpler is not None:
            return simpler
    result = builder.pure(op, dtype, *operands, detail=node.detail)
    if dtype == INT32 and result.op != "constant" and integers.may_wrap(result):
        result.low, result.high, result.fixed = node.low, node.high, node.fixed
    return result


def _as_range(lower: Node, upper: Node) -> Node | None:
    """Return `0 <= a` and `a < size` as one comparison, if that is what these two are."""
    if (lower.op, upper.op) != ("less_equal", "less") or lower.args[1] is not upper.args[0]:
        return None
    a, size = upper.args
    is_range = a.dtype == INT32 and arithmetic.is_constant(lower.args[0], 0) and size.low >= 0
    return integers.is_within(a, size) if is_range else None


def _on_integers(node: Node, a: Node, b: Node | None = None, *_: Node) -> Node | None:
    op = node.op
    if b is None:
        is_implied = op == "assume" and node.low <= a.low and a.high <= node.high
        return a if is_implied else None
    if op in ("quotient", "remainder") and a.low >= 0 and b.low > 0:
        return integers.divide(a, b)[op == "remainder"]
    if op == "multiply" and b.op != "constant" and a.op != "constant" and a.offset:
        # A thread's lines then differ by what is the same for all threads, and takes no register.
        offset = integers.constant(a.offset)
        return integers.add(
            integers.multiply(integers.add(a, offset, -1), b), integers.multiply(offset, b)
        )
    if op in ("min", "max"):
        return integers.extreme(op, a, b)
    if op == "less":
        return integers.compare(op, _floored(a, b), b)
    if op == "less_equal":
        return integers.compare(op, a, _floored(b, a))
    return _ON_INTEGERS[op](a, b) if op in _ON_INTEGERS else None


def _floored(a: Node, bound: Node) -> Node:
    """Drop the part of `a` that cannot carry it past `bound`, so that neighbours share a mask."""
    terms, offset = integers.form(a)
    unit = math.gcd(ALIGNMENT, integers.common_factor(bound), *terms.values())
    return integers.add(a, integers.constant(offset % unit), -1) if offset % unit else a


_ON_BOOLS: dict[str, Callable[..., Node]] = {
    "and": arithmetic.bitwise_and,
    "or": arithmetic.bitwise_or,
    "not": arithmetic.invert,
}
_ON_INTEGERS: dict[str, Callable[[Node, Node], Node]] = {
    "add": arithmetic.add,
    "subtract": arithmetic.subtract,
    "multiply": arithmetic.multiply,
    "and": arithmetic.bitwise_and,
    "equal": arithmetic.equal,
}
