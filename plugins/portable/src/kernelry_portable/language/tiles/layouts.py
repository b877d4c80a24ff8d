"""Which thread computes which elements of a tile.

All tiles that a kernel holds in registers have one layout, in which a thread's rows do not depend
on the columns, nor its columns on the rows. So broadcasting never moves an element.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelry_portable.language import integers
from kernelry_portable.language.builder import current
from kernelry_portable.language.groups import launch_id
from kernelry_portable.language.ir import Shape
from kernelry_portable.language.tiles.fragments import Fragments, Steps
from kernelry_portable.language.values import Value, value


class Place(NamedTuple):
    """An element of a tile."""

    row: Value
    column: Value

    def offsets(self, shape: Shape) -> tuple[int, int]:
        """Return what tells this from the thread's other elements of a tile in the layout."""
        row, column = (integers.form(each.node)[1] for each in self)
        return row * (shape[0] > 1), column * (shape[1] > 1)

    def moved(self, down: int, across: int) -> Place:
        return Place(self.row + down, self.column + across)

    def flipped(self, does_flip: bool = True) -> Place:
        return Place(self.column, self.row) if does_flip else self


class Run(NamedTuple):
    """Neighbouring elements, and whether this thread is the one that stores them."""

    places: Sequence[Place]
    is_own: Value


@dataclass(frozen=True)
class Layout:
    """For each bit of a thread's number, and of an element's, the rows and columns that it moves.

    The pattern repeats after `span` rows and columns.

    Attributes:
        fragments: The matrix instruction whose sums lie like this, if any.
        for_processor: Whether the threads are lanes of vectors, which want neighbouring elements.
    """

    lanes: Steps
    elements: Steps
    fragments: Fragments | None = None
    for_processor: bool = False

    @property
    def threads(self) -> int:
        return 1 << len(self.lanes)

    @property
    def is_wide(self) -> bool:
        return bool(self.fragments and self.fragments.widest)

    def span(self, axis: int) -> int:
        return 1 + sum(step[axis] for step in (*self.lanes, *self.elements))

    def bits(self, axis: int) -> list[int]:
        """Return the bits of a thread's number that move it along an axis."""
        return [bit for bit, step in enumerate(self.lanes) if step[axis]]

    def first(self, axis: int, from_bit: int = 0) -> Value:
        """Return this thread's first row or column; with `from_bit`, that of its subgroup."""
        return from_bits({bit: self.lanes[bit][axis] for bit in self.bits(axis) if bit >= from_bit})

    def offsets(self, axis: int, size: int) -> list[int]:
        """Return how far the thread's rows or columns of a tile are from its first."""
        within = {each[axis] for each in sums_of(self.elements)}
        every = itertools.product(range(0, size, self.span(axis)), sorted(within))
        return [start + offset for start, offset in every] if size > 1 else [0]

    def places(self, shape: Shape) -> dict[tuple[int, int], Place]:
        """Return the thread's elements of a tile, by their offsets."""

        def along(axis: int, size: int) -> dict[int, Value]:
            first = self.first(axis) if size > 1 else value(0)
            return {at: first + at for at in self.offsets(axis, size)}

        rows, columns = itertools.starmap(along, enumerate(shape))
        return {(i, j): Place(rows[i], columns[j]) for i in rows for j in columns}

    def run_length(self, axis: int) -> int:
        """Return how many of a thread's elements are neighbours along an axis, up to 4."""
        steps = {step[axis] for step in self.elements}
        return 4 if {1, 2} <= steps else 2 if 1 in steps else 1

    def runs(self, shape: Shape, axis: int) -> Iterator[Run]:
        """Yield the thread's elements of a tile, in runs along an axis."""
        is_own = value(True)
        for each in range(2):
            is_own &= shape[each] > 1 or self.first(each) == 0
        places, length = self.places(shape), min(self.run_length(axis), shape[axis])
        for i, j in places:
            if (i, j)[axis] % length == 0:
                yield Run([places[i + k * (1 - axis), j + k * axis] for k in range(length)], is_own)


def sums_of(steps: Steps) -> list[tuple[int, int]]:
    """Return, for each number, the sum of the steps of its bits."""
    sums = [(0, 0)]
    for down, across in steps:
        sums += [(i + down, j + across) for i, j in sums]
    return sums


def thread_id() -> Value:
    return launch_id("thread", current().threads or 1)


def from_bits(weights: dict[int, int]) -> Value:
    """Return the sum of the weights of those bits that are set in this thread's number."""
    total = value(0)
    for bit, weight in weights.items():
        if weights.get(bit - 1, 0) * 2 != weight:
            count = next(n for n in itertools.count(1) if weights.get(bit + n) != weight << n)
            total += (thread_id() >> bit) % (1 << count) * weight
    return total


def dealt_runs(shape: Shape, axis: int, longest: int, *, is_padded: bool = False) -> Iterator[Run]:
    """Deal a tile out in runs along an axis, so that neighbouring threads touch adjacent memory.

    Where short lines are padded by a run, eight neighbours take lines that lie in different banks.
    """
    threads, thread = current().threads or 1, thread_id()
    length = math.gcd(shape[axis], longest)
    in_line, lines = shape[axis] // length, shape[1 - axis]
    for first in range(0, in_line * lines, threads):
        if is_padded and in_line in (2, 4) and threads % (8 * in_line) == 0:
            line = (thread // in_line) % (8 // in_line) * in_line + thread // 8 % in_line
            line += thread // (8 * in_line) * 8
            # As one term, since long indices lose their normal form.
            line = Value(integers.assume(line.node, 0, threads // in_line - 1))
            line, run = line + first // in_line, thread % in_line
        elif threads % in_line == 0:
            line, run = thread // in_line + first // in_line, thread % in_line
        else:
            line, run = divmod(thread + first, in_line)
        places = (Place(line % lines, run * length + k).flipped(not axis) for k in range(length))
        yield Run([*places], line < lines)


def tiled(block: Layout, down: int, across: int) -> Layout:
    """Return the layout of so many blocks down and across, each with threads of its own."""
    more = [(0, block.span(1) << bit) for bit in range(across.bit_length() - 1)]
    more += [(block.span(0) << bit, 0) for bit in range(down.bit_length() - 1)]
    return replace(block, lanes=(*block.lanes, *more))
