"""Brings the operands of products into shared memory, ahead of their use where it can."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from kernelry_portable.language.builder import current
from kernelry_portable.language.groups import barrier, shared
from kernelry_portable.language.indexing import ceil_div
from kernelry_portable.language.ir import Block, Node, Shape
from kernelry_portable.language.tiles.elements import Elements
from kernelry_portable.language.tiles.layouts import Layout, Run
from kernelry_portable.language.tiles.panels import Deferred, Panel, Scratch, instruction
from kernelry_portable.language.tiles.staging import Factor, Staging, factor_of, slice_bytes, sliced
from kernelry_portable.language.tiles.survey import Survey
from kernelry_portable.language.values import Operand, Value, value


class _Trip(NamedTuple):
    """What is left to do before the next trip of a loop."""

    factors: Sequence[Factor]
    next_slot: Value
    copies: list[Deferred]
    stores: list[Deferred]


class Operands:
    """The panels of one kernel.

    Attributes:
        ready: The operands that are in shared memory of their own by now.
    """

    def __init__(
        self, survey: Survey, layout: Layout, staging: Staging, elements: Elements, scratch: Scratch
    ) -> None:
        self.ready: dict[Factor, Panel] = {}
        self._survey, self._layout, self._staging = survey, layout, staging
        self._elements, self._scratch = elements, scratch
        self._trips: dict[Block, _Trip] = {}
        self._is_copying = False
        # With one stage, the next trip's operands wait in registers.
        self._lead = max(staging.stages - 1, 1)

    def keep(self, factor: Factor) -> Panel:
        """Stage a tile in memory of its own. It may be on its way until `settle` or a stream."""
        panel = self._new_panel(factor, 1, self._elements)
        is_free = factor.tile not in self._survey.bound
        runs = panel.runs() if is_free else ()
        copies = [panel.copier(run, factor.tile, self._elements) for run in runs]
        if copies and all(copies):
            barrier(shared_only=True)
            _finish([*filter(None, copies)])
            self._copying("matrix_commit")
            self._is_copying = True
        else:
            self._fill([(factor, panel, (0, 0))])
        return panel

    def settle(self) -> None:
        """Wait for the tiles that `keep` is still copying."""
        if self._is_copying:
            self._await(0)

    def slices(self, factors: Sequence[tuple[Factor, int]], unit: int) -> Iterator[list[Panel]]:
        """Yield the panels of operands, each given with its inner axis, in as few parts as fit."""
        passing = [(each, axis) for each, axis in factors if each not in self.ready]
        whole = factors[0][0].tile.shape[factors[0][1]]
        depths = [
            n for n in range(whole, 0, -1) if whole % n == 0 and (n == whole or n % unit == 0)
        ]
        room = self._staging.scratch_bytes if len(passing) == 2 else 1 << 30
        depth = next((n for n in depths if slice_bytes(passing, n) <= room), depths[-1])
        for first in range(0, whole, depth):
            panels, work, used = [], [], 0
            for factor, axis in factors:
                if factor in self.ready:
                    panels.append(self.ready[factor])
                    continue
                shape, form = sliced(factor.tile.shape, axis, depth), factor.form
                array = self._scratch.array(form.word, used + form.words(shape))
                panels.append(Panel(array, used, shape, self._axis(factor, self._elements), form))
                work.append((factor, panels[-1], (0, first) if axis else (first, 0)))
                used += form.words(shape)
            if work:
                self._fill(work)
            yield panels

    def is_lasting(self, panel: Panel) -> bool:
        """Whether a panel has memory of its own, which stays as it is to the end of the block."""
        return any(panel.array is each.array for each in self.ready.values())

    def start_stream(self, loop: Node, counter_at: Sequence[Value], trips: Value) -> None:
        """Before a loop, fetch for its first trips. `counter_at` is its start and its step."""
        factors, (start, step) = self._staging.streamed.get(loop, ()), counter_at
        stages = self._staging.stages
        for factor in factors:
            first_trip = self._elements.ahead(loop, start, value(True))
            self.ready[factor] = self._new_panel(factor, stages, first_trip)
        if not factors:
            self.settle()
            return
        barrier(shared_only=True)
        for trip in range(self._lead):
            copies, stores = self._fetch(loop, start + trip * step, trip < trips, trip)
            _finish(copies + stores)
            self._copying("matrix_commit")
        self._await(self._lead - 1)

    @contextmanager
    def trip(
        self, loop: Node, counter_at: Sequence[Value], trips: Value, trip: Value
    ) -> Iterator[None]:
        """Around a loop's body, provide this trip's operands and fetch those of a later one."""
        factors, (start, step) = self._staging.streamed.get(loop, ()), counter_at
        if not factors:
            yield
            return
        stages, later = self._staging.stages, trip + self._lead
        # They go where the last trip's were, which all threads have done with.
        copies, stores = self._fetch(loop, start + later * step, later < trips, later % stages)
        self._trips[current().blocks[-1]] = _Trip(factors, (trip + 1) % stages, copies, stores)
        self.ready |= {each: self._slot(each, trip % stages) for each in factors}
        yield
        if current().blocks[-1] in self._trips:
            self.turn()

    def turn(self) -> None:
        """Let go of this trip's operands, and make the next one's `ready`."""
        factors, next_slot, copies, stores = self._trips.pop(current().blocks[-1])
        if self._staging.stages == 1:
            barrier(shared_only=True)
        _finish(copies + stores)
        self._copying("matrix_commit")
        self._await(self._lead - 1)
        self.ready |= {each: self._slot(each, next_slot) for each in factors}

    def _await(self, batches_left: int) -> None:
        self._copying("matrix_wait", batches_left)
        self._publish()
        self._is_copying = False

    def end_stream(self, loop: Node) -> None:
        if loop in self._staging.streamed:
            self._copying("matrix_wait", 0)

    def copy_some(self, steps_left: int) -> None:
        """Start a share of this trip's copies. All at once, they would hold up other loads."""
        trip = self._trips.get(current().blocks[-1])
        copies = trip.copies if trip else []
        # With two stages, they must have arrived when this trip ends.
        count = ceil_div(len(copies), max(1, steps_left // (2 if self._staging.stages == 2 else 1)))
        _finish(copies[:count])
        del copies[:count]

    def _fetch(
        self, loop: Node, counter: Value, exists: Value, slot: Operand
    ) -> tuple[list[Deferred], list[Deferred]]:
        elements = self._elements.ahead(loop, counter, exists)
        copies, stores = [], []
        for factor in self._staging.streamed[loop]:
            panel = self._slot(factor, slot)
            for run in panel.runs():
                if copy := panel.copier(run, factor.tile, elements):
                    copies.append(copy)
                else:
                    stores.append(panel.fetch(run, factor.tile, elements))
        return copies, stores

    def _fill(self, work: Sequence[tuple[Factor, Panel, Shape]]) -> None:
        """Store the parts of tiles that begin at some corners, between two barriers."""
        barrier(shared_only=True)
        for (tile, _), panel, corner in work:
            part = replace(panel, corner=corner)
            if tile not in self._survey.bound:
                _finish([part.fetch(run, tile, self._elements) for run in part.runs()])
                continue
            for places, is_own in self._layout.runs(tile.shape, panel.axis):
                for at, first, size in zip(places[0], corner, panel.shape, strict=True):
                    is_own &= (at - first >= 0) & (at - first < size)
                if is_own.node.op != "constant" or is_own.node.detail:
                    part.fetch(Run(places, is_own), tile, self._elements)()
        self._publish()

    def _publish(self) -> None:
        """Let all threads' products read what each has staged."""
        if self._layout.is_wide:
            instruction("matrix_publish")
        barrier(shared_only=True)

    def _new_panel(self, factor: Factor, slots: int, elements: Elements) -> Panel:
        shape, form = factor.tile.shape, factor.form
        array = shared(slots * form.words(shape), form.word)
        return Panel(array, 0, shape, self._axis(factor, elements), form)

    def _slot(self, factor: Factor, slot: Operand) -> Panel:
        return replace(self.ready[factor], start=slot * factor.form.words(factor.tile.shape))

    def _axis(self, factor: Factor, elements: Elements) -> int:
        """Return the axis along which a thread has neighbours, or loads them most cheaply."""
        tile = factor.tile
        if self._layout.for_processor:
            # A second operand is read by vectors, and a first by scalars, in any order.
            for second, flips in (
                factor_of(each, 1, self._layout) for each in self._survey.products
            ):
                if second == factor:
                    return int(not flips)
            if tile in self._survey.bound:
                return 1
        if tile in self._survey.bound:
            return int(self._layout.run_length(1) >= self._layout.run_length(0))
        reads = [n for n in elements.sources(tile) if n.op == "tile_read" and n.shape == tile.shape]
        return elements.fastest_axis(reads[0].args[0]) if reads else 1

    def _copying(self, op: str, *operands: int) -> None:
        if "matrix_copy" in current().natives and self._layout.fragments:
            instruction(op, *operands)


def _finish(work: Sequence[Deferred]) -> None:
    for each in work:
        each()
