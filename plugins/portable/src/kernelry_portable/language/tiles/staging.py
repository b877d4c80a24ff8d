"""Decides when the operands of products go into shared memory, within the room that there is."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelry_portable.language import shuffles
from kernelry_portable.language.builder import current
from kernelry_portable.language.ir import SCALAR, Node, Shape
from kernelry_portable.language.tiles.layouts import Layout
from kernelry_portable.language.tiles.panels import Form
from kernelry_portable.language.tiles.survey import Survey, is_held, suits

# Enough trips under way to hide the latency of memory.
_MOST_STAGES = 4
# Two groups on a compute unit hide each other's barriers, which is worth more than a stage.
_HALF_A_UNIT, _THREADS_OF_HALF = 112 << 10, 128
# The registers that a thread can spare for operands that a loop does not change.
_MOST_HELD_WORDS = 64
# A compute unit's registers, and those that a thread needs beside the sums of wide instructions.
_REGISTERS, _BESIDE_SUMS, _MOST_RESIDENTS = 1 << 16, 40, 4


class Factor(NamedTuple):
    """A tile that some product reads from shared memory, as it is or transposed."""

    tile: Node
    form: Form


@dataclass
class Staging:
    """Where operands are staged. The others go to scratch memory as their product needs them.

    Attributes:
        kept: Those that a loop does not change, which are staged where they are made.
        held: Those of them that go to registers instead, as the fragments of a first operand.
        streamed: For a loop, those that are fetched ahead of the trip that needs them.
        stages: How many trips' worth of those there is room for.
        scratch_bytes: The room that is left.
        residents: How many groups should fit on a compute unit at once.
    """

    kept: set[Factor] = field(default_factory=set)
    streamed: dict[Node, list[Factor]] = field(default_factory=dict)
    stages: int = 2
    scratch_bytes: int = 0
    held: set[Factor] = field(default_factory=set)
    residents: int = 1


def factor_of(product: Node, side: int, layout: Layout) -> tuple[Factor, bool]:
    """Return an operand of a product, and whether it is that tile's transpose."""
    tile, is_flipped = product.args[side], False
    while tile.op == "tile_transpose":
        tile, is_flipped = tile.args[0], not is_flipped
    form = Form.of(product.detail, layout, for_fragments=suits(layout.fragments, product))
    return Factor(tile, form), is_flipped


def stays_in_registers(product: Node, survey: Survey, layout: Layout) -> bool:
    """Whether a product's first operand lies in the threads as its fragments would."""
    return product.args[0] in survey.bound and _takes_registers(product, layout)


def _takes_registers(product: Node, layout: Layout) -> bool:
    fragments = layout.fragments
    if fragments is None or fragments.is_opaque or not suits(fragments, product):
        return False
    has_whole_rows = layout.span(1) == fragments.columns == fragments.depth
    return has_whole_rows and fragments.operand_elements != () and "matrix_a" in current().natives


def slice_bytes(factors: list[tuple[Factor, int]], depth: int) -> int:
    """Return the room for `depth` steps of some operands, each given with its inner axis."""
    return sum(each.form.nbytes(sliced(each.tile.shape, axis, depth)) for each, axis in factors)


def sliced(shape: Shape, axis: int, size: int) -> Shape:
    return (shape[0], size) if axis else (size, shape[1])


def plan_staging(survey: Survey, layout: Layout, shared_bytes: int) -> Staging:
    """Return the quickest staging that fits, or else the smallest."""
    factors = {
        product: [
            factor_of(product, side, layout)[0]
            for side in range(stays_in_registers(product, survey, layout), 2)
        ]
        for product in survey.products
    }
    kept: set[Factor] = set()
    streamed: dict[Node, dict[Factor, None]] = {}
    for product, each in ((node, each) for node, pair in factors.items() for each in pair):
        around = survey.loops[product]
        if each.tile.shape == SCALAR or not around:
            continue
        if survey.loops[each.tile] != around:
            kept.add(each)
        elif layout.for_processor:
            continue  # Its vectors take turns, so no load runs beside a product.
        elif product.block is around[-1].bodies[0] and _can_stream(each.tile, around[-1], survey):
            streamed.setdefault(around[-1], {})[each] = None
    room, flowing = (
        shared_bytes - _other_bytes(survey, layout),
        {*itertools.chain(*streamed.values())},
    )

    def nbytes(chosen: set[Factor]) -> int:
        return sum(each.form.nbytes(each.tile.shape) for each in chosen)

    def scratch(own: set[Factor]) -> int:
        return max((nbytes({*pair} - own) for pair in factors.values()), default=0)

    kept -= flowing
    holdable = _holdable(kept, survey, layout)
    for most, stages, holds in _choices(survey, layout, room):
        held = holdable if holds else set()
        left = most - nbytes(kept - held) - stages * nbytes(flowing)
        if left >= scratch(kept | flowing):
            loops = {loop: [*each] for loop, each in streamed.items()}
            residents = _residents(survey, layout, shared_bytes // max(shared_bytes - left, 1))
            return Staging(kept - held, loops, stages, left, held, residents)
    if room - nbytes(kept) >= scratch(kept):
        return Staging(kept, scratch_bytes=room - nbytes(kept))
    return Staging(scratch_bytes=room)


def _choices(survey: Survey, layout: Layout, room: int) -> Iterable[tuple[int, int, bool]]:
    """Return the bytes to use, the stages, and whether to hold operands; the quickest first."""
    if "matrix_copy" not in current().natives or layout.fragments is None:
        holding = [False] if layout.is_wide else [False, True]
        return [(room, stages, holds) for holds in holding for stages in (2, 1)]
    if layout.is_wide and len(survey.products) > 1:
        # Such a trip is long enough for the next one's operands, and more groups fill its gaps.
        return [(room, 2, False)]
    # Larger groups have the registers of a compute unit to themselves anyway.
    rooms = [min(room, _HALF_A_UNIT), room] if layout.threads <= _THREADS_OF_HALF else [room]
    return itertools.product(rooms, range(_MOST_STAGES, 1, -1), [False])


def _residents(survey: Survey, layout: Layout, most: int) -> int:
    """Return for how many groups at once the compiler should save registers."""
    sums = sum(math.prod(each.shape) for each in survey.products)
    fitting = _REGISTERS // (sums + _BESIDE_SUMS * layout.threads)
    return max(min(fitting, most, _MOST_RESIDENTS), 1) if len(survey.products) > 1 else 1


def _holdable(kept: set[Factor], survey: Survey, layout: Layout) -> set[Factor]:
    """Return those operands that products could take from registers, as far as there are enough."""
    uses = [(n, side, *factor_of(n, side, layout)) for n in survey.products for side in range(2)]
    unfit = {
        each for n, side, each, flips in uses if side or flips or not _takes_registers(n, layout)
    }
    held, words = set(), 0
    for each in sorted(kept - unfit, key=lambda each: each.tile.serial):
        words += math.prod(each.tile.shape) // each.form.in_word // layout.threads
        if words <= _MOST_HELD_WORDS:
            held.add(each)
    return held


def needs_own_panel(node: Node, survey: Survey) -> bool:
    """Whether a node transposes a tile in registers for something other than a product."""
    if node.op != "tile_transpose" or node.args[0] not in survey.bound:
        return False
    as_operand = sum(product.args[:2].count(node) for product in survey.products)
    return survey.uses[node] > as_operand


def shuffles_reduce(layout: Layout, axis: int) -> bool:
    """Whether the threads along an axis are neighbours within a subgroup."""
    bits = layout.bits(axis)
    size = shuffles.native_size(current().natives, layout.threads) or 1
    return bits == [*range(len(bits))] and 1 << len(bits) <= size


def _other_bytes(survey: Survey, layout: Layout) -> int:
    """Return the shared memory of transposes, reductions and the sums of opaque fragments."""
    own, fragments = 0, layout.fragments
    scratch = {"float32": 0}
    if fragments and fragments.is_opaque:
        scratch["float32"] = (
            4 * fragments.rows * fragments.columns * layout.threads // fragments.threads
        )
    for node in survey.nodes:
        if needs_own_panel(node, survey):
            assert node.dtype is not None
            own += Form.of(node.dtype, layout).nbytes(node.shape)
        elif node.op == "tile_reduce" and not shuffles_reduce(layout, axis := node.detail[0]):
            assert node.dtype is not None
            size = max(node.dtype.itemsize, 4) * max(node.shape) << len(layout.bits(axis))
            scratch[node.dtype.name] = max(scratch.get(node.dtype.name, 0), size)
    return own + sum(scratch.values())


def _can_stream(tile: Node, loop: Node, survey: Survey) -> bool:
    """Whether a tile is loaded, and is known for later trips of a loop before they begin."""
    body = list(loop.bodies[0].walk())
    if loop.unrolled or tile in survey.bound or any(node.op == "break" for node in body):
        return False
    needed = {tile}
    for node in reversed(body):
        if node in needed:
            if is_held(node) or needs_own_panel(node, survey):
                return False
            needed.update(node.args)
    return any(node.op == "tile_read" for node in needed)
