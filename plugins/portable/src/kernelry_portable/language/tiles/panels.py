"""Tiles in shared memory, and how they get there."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import kernelry as kr
from kernelry_portable.language.builder import current
from kernelry_portable.language.control import when
from kernelry_portable.language.formats import format_of
from kernelry_portable.language.groups import shared
from kernelry_portable.language.indexing import ceil_div
from kernelry_portable.language.ir import LANES, UINT32, DType, Memory, Node, Shape
from kernelry_portable.language.memory import Input, Output
from kernelry_portable.language.subgroups import subgroup_shuffle
from kernelry_portable.language.tiles.elements import ALIGNMENT, Elements, is_true, lane_of
from kernelry_portable.language.tiles.layouts import Layout, Place, Run, dealt_runs, thread_id
from kernelry_portable.language.values import Operand, Value, encode, value

#: The second half of a copy into shared memory, whose loads or indices have been traced.
Deferred: TypeAlias = Callable[[], object]

_BANKS = 32
#: By a panel's axis, what the matrix templates call the order of its elements.
ORDERS = ("columns", "rows")


class Form(NamedTuple):
    """How a tile's elements are kept: rounded to `dtype`, and for matrix instructions or not."""

    dtype: DType
    for_fragments: bool
    is_swizzled: bool = False
    for_processor: bool = False

    @classmethod
    def of(cls, dtype: DType, layout: Layout, *, for_fragments: bool = False) -> Form:
        return cls(dtype, for_fragments, for_fragments and layout.is_wide, layout.for_processor)

    @property
    def is_skewed(self) -> bool:
        """Whether a thread moves four elements at once, in memory that has banks."""
        return not (self.for_fragments or self.for_processor)

    @property
    def longest_run(self) -> int:
        return 1 if self.for_processor else ALIGNMENT if self.in_word > 1 else LANES

    @property
    def in_word(self) -> int:
        """How many elements share a word."""
        return 4 // self.dtype.itemsize if self.for_fragments else 1

    @property
    def word(self) -> DType:
        return UINT32 if self.in_word > 1 else format_of(self.dtype).value_dtype

    def words(self, shape: Shape) -> int:
        """Return the room that a tile takes, with its lines along either axis."""
        if self.is_swizzled:
            return ceil_div(shape[0] * shape[1] // self.in_word, 8 * _BANKS) * 8 * _BANKS
        if self.for_fragments:
            return max(
                lines * (length // self.in_word + LANES) for lines, length in (shape, shape[::-1])
            )
        return ceil_div(shape[0] * shape[1] + max(shape), LANES) * LANES

    def nbytes(self, shape: Shape) -> int:
        return self.words(shape) * max(self.word.itemsize, 4)


@dataclass(frozen=True)
class Panel:
    """A tile in shared memory, as lines along `axis` from the word `start`.

    Padding puts what neighbouring threads read in different banks: 16 bytes after each line for
    matrix instructions, and otherwise after each fourth, since a thread reads four lines. While a
    slice of a tile is stored, `corner` is where it begins.

    A swizzled panel has no padding. It is cut into blocks whose lines have up to 128 bytes, and
    each 16 bytes of those are at their number xor that of their 128 bytes, as far as a line goes.
    """

    array: Output
    start: Operand
    shape: Shape
    axis: int
    form: Form
    corner: Shape = (0, 0)
    _vectors: dict[Node, tuple[Value, ...]] = field(default_factory=dict, init=False)

    @property
    def pitch(self) -> int:
        words = self.shape[self.axis] // self.form.in_word
        if self.form.is_swizzled:
            return math.gcd(words, _BANKS)
        return words + LANES * self.form.for_fragments

    @property
    def block_words(self) -> int:
        return self.shape[1 - self.axis] * self.pitch

    def flipped(self, does_flip: bool) -> Panel:
        """Return the same memory as the transposed tile."""
        return (
            replace(self, shape=self.shape[::-1], axis=1 - self.axis)
            if does_flip
            else replace(self)
        )

    def index(self, place: Place) -> Value:
        line, along = place.moved(-self.corner[0], -self.corner[1]).flipped(not self.axis)
        if self.form.is_swizzled:
            count = self.pitch // LANES
            vector = along // (LANES * self.form.in_word) % count
            moved = vector ^ line // (_BANKS // self.pitch) % count
            return (
                self.unswizzled(Place(line, along).flipped(not self.axis))
                + (moved - vector) * LANES
            )
        skew = line // LANES * LANES if self.form.is_skewed else 0
        return self.start + line * self.pitch + skew + along // self.form.in_word

    def unswizzled(self, place: Place) -> Value:
        line, along = place.flipped(not self.axis)
        block, vector = divmod(along // (LANES * self.form.in_word), self.pitch // LANES)
        within = vector * LANES + along // self.form.in_word % LANES
        return self.start + block * self.block_words + line * self.pitch + within

    def get(self, place: Place) -> Value:
        """Return an element, from a vector that its neighbours share if that is aligned."""
        index = self.index(place)
        lane = lane_of(index)
        if lane is None or self.pitch % LANES or self.form.for_processor:
            return self.array[index]
        vector = self._vectors.get((index - lane).node)
        if vector is None or not all(current().is_visible(each.node) for each in vector):
            vector = self._vectors[(index - lane).node] = self.array.load4(index - lane)
        return vector[lane]

    def put(self, run: Run, values: Sequence[Value]) -> None:
        """Store a run that lies along the lines."""
        dtype, index = self.form.dtype, self.index(run.places[0])
        if self.form.in_word > 1 and len(values) == 1:
            # The other half of the word is the next thread's.
            values = values[0], subgroup_shuffle(values[0], thread_id() ^ 1)
            run = run._replace(is_own=run.is_own & (thread_id() % 2 == 0))
        if self.form.in_word > 1:
            words = [pack(*pair, dtype) for pair in zip(values[::2], values[1::2], strict=True)]
        else:
            words = [each.astype(dtype) for each in values]
        with only_if(run.is_own):
            if len(words) == LANES and lane_of(index) == 0:
                self.array.store4(index, words)
            else:
                for k, word in enumerate(words):
                    self.array[index + k] = word

    def copier(self, run: Run, node: Node, elements: Elements) -> Deferred | None:
        """Return what copies a run's bytes past the registers, if the dialect can."""
        if not (source := self._as_such("matrix_copy", run, node, elements)):
            return None

        def copy() -> None:
            address = instruction("matrix_address", source[0], memory=node.detail.memory)
            self._write("matrix_copy", run, address, source[1])

        return copy

    def fetch(self, run: Run, node: Node, elements: Elements) -> Deferred:
        """Load a run of a tile into registers, and return what stores it."""
        if source := self._as_such("matrix_fetch", run, node, elements):
            fetched = instruction("matrix_fetch", *source, memory=node.detail.memory)
            return functools.partial(self._write, "matrix_put", run, fetched)
        # What is computed from the loads would wait for them, so that comes with the store.
        reads = [each for each in elements.sources(node) if each.op == "tile_read"]
        for read, place in itertools.product(reads, run.places):
            elements.at(read, place)
        return lambda: self.put(run, [elements.at(node, place) for place in run.places])

    def runs(self) -> Iterator[Run]:
        """Yield this thread's share of a tile that any thread can compute."""
        is_padded = self.form.for_fragments and not self.form.is_swizzled
        for run in dealt_runs(self.shape, self.axis, self.form.longest_run, is_padded=is_padded):
            yield Run([place.moved(*self.corner) for place in run.places], run.is_own)

    def _as_such(
        self, op: str, run: Run, node: Node, elements: Elements
    ) -> tuple[Value, Value] | None:
        """Return a run's index and mask, if it is 16 aligned bytes that `op` can move unchanged."""
        is_plain = node.op == "tile_read" and type(node.detail) is Input
        if not (is_plain and self.form.for_fragments and op in current().natives):
            return None
        dtype, storage = node.detail.memory.dtype, node.detail.memory.storage
        if dtype != self.form.dtype or storage.element.itemsize != dtype.itemsize:
            return None
        indices, masks = ([elements.at(arg, place) for place in run.places] for arg in node.args)
        if len(indices) * dtype.itemsize != 16 or not is_vector(indices, masks):
            return None
        return indices[0], masks[0] & elements.wanted

    def _write(self, op: str, run: Run, *operands: Value | Node) -> None:
        index = self.index(run.places[0])
        with only_if(run.is_own):
            instruction(op, index, *operands, memory=self.array.memory)


class Scratch:
    """Shared memory that each step of a kernel may overwrite, after a barrier."""

    def __init__(self) -> None:
        self._arrays: dict[DType, Output] = {}

    def array(self, dtype: DType, size: int) -> Output:
        if dtype not in self._arrays:
            self._arrays[dtype] = shared(size, dtype)
        memory = self._arrays[dtype].memory
        memory.size = max(memory.size, size)
        return self._arrays[dtype]


def is_vector(indices: Sequence[Value], masks: Sequence[Value]) -> bool:
    """Whether these are aligned neighbours under one mask."""
    pairs = enumerate(zip(indices, masks, strict=True))
    return lane_of(indices[0], len(indices)) == 0 and all(
        (index - k).node is indices[0].node and mask.node is masks[0].node
        for k, (index, mask) in pairs
    )


def pack(low: Value, high: Value, dtype: DType) -> Value:
    """Return two floats rounded to a dtype of 16 bits, in one word."""
    builder, form, op = current(), format_of(dtype), f"pack_{kr.dtypes.dtype_name(dtype)}"
    if op in builder.natives and (form, low.node) not in builder.codes:
        return Value(builder.pure(op, UINT32, low.node, high.node))
    return encode(form, low)[0] | encode(form, high)[0] << 16


def instruction(
    op: str, *operands: Operand | Node, memory: Memory | None = None, **fields: Any
) -> Node:
    """Append a statement of the dialect's matrix templates. Its node names what it declares."""
    nodes = (each if isinstance(each, Node) else value(each).node for each in operands)
    node = current().append(op, None, *nodes, detail=memory)
    node.fields = fields
    return node


@contextmanager
def only_if(condition: Value) -> Iterator[None]:
    """As `when`, but with no branch where the condition is known to hold."""
    if is_true(condition):
        yield
    else:
        with when(condition):
            yield
