"""Lowers products: to matrix instructions, or to sums in each thread's registers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from kernelry_portable.language.builder import current
from kernelry_portable.language.control import loop, var
from kernelry_portable.language.ir import LANES, DType, Node
from kernelry_portable.language.logic import fma
from kernelry_portable.language.tiles.elements import Elements, Held
from kernelry_portable.language.tiles.instructions import Blocks, MatrixCores, Pair
from kernelry_portable.language.tiles.layouts import Layout, Place
from kernelry_portable.language.tiles.operands import Operands
from kernelry_portable.language.tiles.panels import Panel, Scratch
from kernelry_portable.language.tiles.staging import Factor, factor_of, stays_in_registers
from kernelry_portable.language.tiles.survey import Survey, suits
from kernelry_portable.language.tiles.wide import WideCores
from kernelry_portable.language.values import Value, value


class Products:
    """The products of one kernel, and the variables that stay in fragments."""

    def __init__(
        self,
        survey: Survey,
        layout: Layout,
        elements: Elements,
        operands: Operands,
        scratch: Scratch,
        residents: int,
    ) -> None:
        self._survey, self._layout = survey, layout
        self._elements, self._operands = elements, operands
        self._wide: WideCores | None = None
        self._cores: MatrixCores | None = None
        if layout.fragments and layout.is_wide:
            self._wide = WideCores(layout, layout.fragments, residents)
        elif layout.fragments:
            self._cores = MatrixCores(layout, layout.fragments, scratch)
        self._accumulators = _accumulators(survey, layout)
        self._held: dict[Factor, Blocks] = {}
        self._sums: dict[Node, Blocks] = {}
        self._carried: dict[Node, Pair] = {}

    def takes_variable(self, variable: Node) -> bool:
        """Declare a variable as fragments, if only products add to it."""
        if self._cores and variable in self._accumulators.values():
            self._sums[variable] = self._cores.zeros(variable.shape)
        return variable in self._sums

    def read(self, node: Node) -> Held | None:
        """Return the elements of such a variable, unless the reader is one of those products."""
        if not self._cores or any(product.args[2] is node for product in self._accumulators):
            return None
        return self._cores.to_elements(self._sums[node.args[0]])

    def hold(self, factor: Factor) -> None:
        """Make the fragments of a first operand here, for the products that follow."""
        self._held[factor] = self._in_registers(factor.tile, factor.form.dtype)

    def _in_registers(self, tile: Node, dtype: DType) -> Blocks:
        assert self._cores is not None
        held = self._elements.in_layout(tile, self._layout, tile.shape)
        return self._cores.to_operands(tile.shape, held, dtype)

    def start_loop(self, node: Node, streamed: Sequence[Factor]) -> None:
        """If a loop is one product, have each trip load the first fragments of the next.

        The matrix cores then have work while the threads meet at the barrier between trips.
        """
        inside = [each for each in node.bodies[0].walk() if each.op == "tile_dot"]
        if not (self._cores and len(inside) == 1 and "matrix_assign" in current().natives):
            return
        (product,) = inside
        is_streamed = all(factor_of(product, k, self._layout)[0] in streamed for k in range(2))
        if is_streamed and suits(self._layout.fragments, product):
            a, b = next(self._panels(product, LANES))
            self._carried[product] = self._cores.operands(a, b, product.shape, 0)

    def lower(self, node: Node) -> Held | None:
        """Return the elements of a product, unless it went into a variable's fragments."""
        cores, fragments = self._cores, self._layout.fragments
        if self._wide and fragments and suits(fragments, node):
            return self._start_wide(node, self._wide, fragments.depth)
        if not (cores and fragments and suits(fragments, node)):
            held = self._start(node)
            for a, b in self._panels(node, LANES):
                held = _multiply_in_registers(a, b, held, self._layout)
            return held
        adds_later = len(node.args) > 2 and fragments.is_opaque
        if node in self._accumulators:
            sums = self._sums[self._accumulators[node]]
        elif len(node.args) > 2 and not adds_later:
            sums = cores.from_elements(node.shape, self._start(node))
        else:
            sums = cores.zeros(node.shape)
        for panels in self._panels(node, fragments.depth):
            self._multiply(node, panels, sums, cores, fragments.depth)
        if node in self._accumulators:
            return None
        held = cores.to_elements(sums)
        if adds_later:
            return {at: (Value(x) + Value(held[at])).node for at, x in self._start(node).items()}
        return held

    def drain(self) -> None:
        """Wait for the products that run beside the threads."""
        if self._wide:
            self._wide.drain()

    def _start_wide(self, node: Node, cores: WideCores, step: int) -> Held | None:
        held, left = self._start(node) if node.args[2:] else None, node.args[0]
        for *first, b in self._panels(node, step):
            a = first[0] if first else self._elements.in_layout(left, self._layout, left.shape)
            held = cores.start(node.shape, a, b, held)
            self._operands.copy_some(1)
            if not all(map(self._operands.is_lasting, (*first, b))):
                cores.drain()
        return held

    def _multiply(
        self, node: Node, panels: Sequence[Panel], sums: Blocks, cores: MatrixCores, step: int
    ) -> None:
        held, b = self._held.get(factor_of(node, 0, self._layout)[0]), panels[-1]
        a = panels[0] if panels[1:] else held or self._in_registers(node.args[0], node.detail)
        carried, depth = self._carried.get(node), b.shape[0]
        # The next step's operands are on their way while these are multiplied.
        upcoming = carried or cores.operands(a, b, node.shape, 0)
        for along in range(step, depth + 1, step):
            present = upcoming
            if along < depth:
                upcoming = cores.operands(a, b, node.shape, along)
            self._operands.copy_some((depth - along) // step + (not carried))
            if along == depth and carried:
                self._operands.turn()
                a, b = next(self._panels(node, step))
                upcoming = cores.operands(a, b, node.shape, 0)
            cores.multiply(sums, present)
        if carried:
            cores.assign(carried, upcoming)

    def _panels(self, node: Node, unit: int) -> Iterator[list[Panel]]:
        """Yield the operands that are in shared memory, for each slice of the inner axis."""
        is_held = factor_of(node, 0, self._layout)[0] in self._held
        first = is_held or stays_in_registers(node, self._survey, self._layout)
        sides = {side: factor_of(node, side, self._layout) for side in range(first, 2)}
        factors = [(factor, int(side == flips)) for side, (factor, flips) in sides.items()]
        for panels in self._operands.slices(factors, unit):
            yield [
                panel.flipped(flips)
                for panel, (_, flips) in zip(panels, sides.values(), strict=True)
            ]

    def _start(self, node: Node) -> Held:
        if node.args[2:]:
            return self._elements.in_layout(node.args[2], self._layout, node.shape)
        return dict.fromkeys(self._layout.places(node.shape), value(0, node.dtype).node)


def _multiply_in_registers(a: Panel, b: Panel, start: Held, layout: Layout) -> Held:
    """Return `start + a @ b`."""
    places, depth = layout.places((a.shape[0], b.shape[1])), a.shape[1]
    step = math.gcd(depth, LANES)
    sums = {at: var(Value(node)) for at, node in start.items()}
    for trip in loop(depth // step):
        totals = {at: each.get() for at, each in sums.items()}
        for along in (trip * step + k for k in range(step)):
            rows = {i: place.row for (i, _), place in places.items()}
            columns = {j: place.column for (_, j), place in places.items()}
            xs = {i: a.get(Place(row, along)) for i, row in rows.items()}
            ys = {j: b.get(Place(along, column)) for j, column in columns.items()}
            totals = {(i, j): fma(xs[i], ys[j], total) for (i, j), total in totals.items()}
        for at, total in totals.items():
            sums[at].set(total)
    return {at: each.node for at, each in sums.items()}


def _accumulators(survey: Survey, layout: Layout) -> dict[Node, Node]:
    """Return the products whose variable can stay in fragments, with that variable."""
    found = {n: each for n, each in survey.accumulators().items() if suits(layout.fragments, n)}
    others = {n.args[0] for n in survey.nodes if n.op == "assign" and n.args[1] not in found}
    return {n: each for n, each in found.items() if each not in others and _is_zero(each.args[0])}


def _is_zero(node: Node) -> bool:
    if node.op == "tile_spread":
        return _is_zero(node.args[0])
    return node.op == "constant" and node.detail == 0
