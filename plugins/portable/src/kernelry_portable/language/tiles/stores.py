"""Lowers the statements that act on each element of a tile, such as stores."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

from kernelry_portable.language import shuffles
from kernelry_portable.language.builder import current
from kernelry_portable.language.ir import LANES, Node, Shape
from kernelry_portable.language.logic import where
from kernelry_portable.language.tiles.elements import Elements
from kernelry_portable.language.tiles.layouts import Layout, Place, Run, dealt_runs, thread_id
from kernelry_portable.language.tiles.panels import Deferred, is_vector, only_if
from kernelry_portable.language.tiles.survey import Survey
from kernelry_portable.language.values import Value

_Reader = Callable[[Place], Value]


def lower_statement(node: Node, survey: Survey, layout: Layout, elements: Elements) -> None:
    """Trace a statement for each element, in the one thread that owns it."""
    is_store = node.op == "tile_write" and node.detail[1] == "store"
    readers: list[_Reader] = [partial(elements.at, arg) for arg in node.args]
    runs: Iterable[Run]
    if node not in survey.bound:
        axis = elements.fastest_axis(node.args[0]) if is_store else 1
        runs = dealt_runs(node.shape, axis, 1 if layout.for_processor else LANES)
    elif is_store and (wide := _wider(node, survey, layout, elements)):
        runs = wide.runs(node.shape, 1)
        readers[1] = _traded(readers[1], node.shape, layout, wide.lanes[0][1])
    else:
        runs = layout.runs(node.shape, 1)
    statements = (each for run in runs for each in _statements(node, run, readers))
    # In one branch, the loads of fused tails can be under way together.
    for guard, alike in itertools.groupby(statements, lambda each: each[0].node):
        actions = [action for _, action in alike]
        with only_if(Value(guard)):
            for action in actions:
                action()


def _statements(node: Node, run: Run, readers: list[_Reader]) -> Iterator[tuple[Value, Deferred]]:
    """Yield the statements of a run, each with its condition."""
    *operands, guards = ([*map(read, run.places)] for read in readers)
    output: Any
    output, op = node.detail if node.op == "tile_write" else (None, node.op)
    if op == "store" and len(guards) == LANES and is_vector(operands[0], guards):
        yield run.is_own & guards[0], partial(output.write, operands[0][0], operands[1])
        return
    for guard, *values in zip(guards, *operands, strict=True):
        if op == "store":
            action = partial(output.write, values[0], values[1:])
        elif output is not None:
            action = partial(output.update, op, *values)
        else:
            nodes = (each.node for each in values)
            action = partial(current().append, op, None, *nodes, detail=node.detail)
        yield run.is_own & guard, action


def _wider(store: Node, survey: Survey, layout: Layout, elements: Elements) -> Layout | None:
    """Return the layout in which a store has vectors, once neighbouring threads trade pairs."""
    index, _, guard = store.args
    far = max((step for step in layout.elements if step[1] > 2), default=None)
    has_pairs = layout.run_length(1) == 2 and layout.lanes[:1] == ((0, 2),) and store.shape[1] > 1
    if not (far and has_pairs) or {index, guard} & survey.bound:
        return None
    swapped = tuple((0, 2) if step == far else step for step in layout.elements)
    wide = Layout((far, *layout.lanes[1:]), swapped)
    places = next(wide.runs(store.shape, 1)).places
    indices, guards = ([elements.at(arg, place) for place in places] for arg in (index, guard))
    can_trade = is_vector(indices, guards) and shuffles.native_size(current().natives, wide.threads)
    return wide if can_trade else None


def _traded(read: _Reader, shape: Shape, layout: Layout, far: int) -> _Reader:
    """Of two pairs that lie `far` apart, the even thread gets the first, the odd the second."""
    places, is_odd = layout.places(shape), thread_id() % 2 == 1

    @cache
    def trade(row: int, column: int) -> tuple[Value, Value]:
        first, second = (read(places[row, column + step]) for step in (0, far))
        (received,) = shuffles.exchange((where(is_odd, first, second),), 1)
        return where(is_odd, received, first), where(is_odd, second, received)

    def element(place: Place) -> Value:
        row, column = place.offsets(shape)
        return trade(row, column & ~2)[column >> 1 & 1]

    return element
