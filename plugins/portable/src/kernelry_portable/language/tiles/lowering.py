"""Turns the nodes of a tile kernel into those of a group's threads.

Products, reductions and variables are computed where they stand, in the kernel's layout. All else
is computed where an element is needed, by the thread that needs it.
"""

from __future__ import annotations

from kernelry_portable.language import integers
from kernelry_portable.language.builder import current
from kernelry_portable.language.groups import barrier
from kernelry_portable.language.ir import INT32, READS, SCALAR, Block, Node, Shape
from kernelry_portable.language.tiles.elements import Elements, Held, aligning
from kernelry_portable.language.tiles.layouts import Layout, Place
from kernelry_portable.language.tiles.operands import Operands
from kernelry_portable.language.tiles.panels import Form, Scratch
from kernelry_portable.language.tiles.products import Products
from kernelry_portable.language.tiles.reductions import reduce_tile
from kernelry_portable.language.tiles.staging import (
    Factor,
    needs_own_panel,
    plan_staging,
)
from kernelry_portable.language.tiles.stores import lower_statement
from kernelry_portable.language.tiles.survey import Survey, is_held
from kernelry_portable.language.tiles.wide import Running
from kernelry_portable.language.values import Value, value


class Lowering:
    """Traces a surveyed tile kernel into the current builder."""

    def __init__(self, survey: Survey, layout: Layout, groups: int, shared_bytes: int) -> None:
        self._survey, self._layout = survey, layout
        self._elements, self._scratch = Elements(groups, aligning(survey.nodes)), Scratch()
        self._staging = plan_staging(survey, layout, shared_bytes)
        self._operands = Operands(survey, layout, self._staging, self._elements, self._scratch)
        self._products = Products(
            survey, layout, self._elements, self._operands, self._scratch, self._staging.residents
        )
        self._variables: dict[Node, Held] = {}
        self._late: list[Node] = []

    def block(self, block: Block) -> None:
        made = current().blocks[-1].nodes
        for node in block.nodes:
            before = len(made)
            self._lower(node)
            for factor in self._staging.kept:
                if factor.tile is node:
                    self._operands.ready[factor] = self._operands.keep(factor)
            for factor in self._staging.held:
                if factor.tile is node:
                    self._products.hold(factor)
            if node.dtype is None and node.location and not node.bodies:
                for each in Block(made[before:]).walk():
                    each.location = each.location if each.op in READS else node.location
        if any(node.op == "tile_dot" for node in block.nodes):
            self._catch_up()
        self._operands.settle()

    def _catch_up(self) -> None:
        """Wait for the products under way, and give variables the results that are due to them."""
        self._products.drain()
        late, self._late = self._late, []
        for node in late:
            self._set(*node.args)

    def _lower(self, node: Node) -> None:
        if node.op in ("tile_dot", "branch", "break"):
            self._operands.settle()
        if node.op in ("loop", "break") or self._needs_results(node):
            self._catch_up()
        if node.op in _HANDLERS:
            _HANDLERS[node.op](self, node)
        elif node.dtype is None:
            lower_statement(node, self._survey, self._layout, self._elements)
        elif is_held(node):
            # It reads an output, which other threads may have written, or may write next.
            barrier()
            self._hold(node, self._of(node, node.shape))
            barrier()
        elif node.shape == SCALAR:
            self._hold(node, self._of(node, SCALAR))
        elif needs_own_panel(node, self._survey):
            panel = self._operands.keep(Factor(node.args[0], Form.of(node.dtype, self._layout)))
            self._elements.stored[node] = panel.flipped(True).get

    def _needs_results(self, node: Node) -> bool:
        """Whether a node has products of its own, or uses a variable that is waiting for one."""
        waiting = {each.args[0] for each in self._late}
        return not waiting.isdisjoint(node.args) or any(
            each.op in ("tile_dot", "loop", "break") or not waiting.isdisjoint(each.args)
            for body in node.bodies
            for each in body.walk()
        )

    def _of(self, node: Node, shape: Shape) -> Held:
        return self._elements.in_layout(node, self._layout, shape)

    def _hold(self, node: Node, held: Held) -> None:
        if node.shape == SCALAR:
            self._elements.known[node] = held[0, 0]
        else:
            self._elements.held[node] = held

    def _uniform(self, node: Node) -> Value:
        return self._elements.at(node, Place(value(0), value(0)))

    def variable(self, node: Node) -> None:
        if self._products.takes_variable(node):
            return
        initial = self._of(node.args[0], node.shape).items()
        self._variables[node] = {
            at: current().append("variable", node.dtype, x) for at, x in initial
        }

    def read(self, node: Node) -> None:
        (variable,) = node.args
        if variable in self._variables:
            each = self._variables[variable].items()
            self._hold(node, {at: current().append("read", node.dtype, x) for at, x in each})
        elif (held := self._products.read(node)) is not None:
            self._hold(node, held)

    def assign(self, node: Node) -> None:
        new = node.args[1]
        if isinstance(self._elements.held.get(new), Running) and new.block is node.block:
            self._late.append(node)
        else:
            self._set(*node.args)

    def _set(self, variable: Node, new: Node) -> None:
        for at, element in (
            self._of(new, variable.shape).items() if variable in self._variables else ()
        ):
            current().append("assign", None, self._variables[variable][at], element)

    def loop(self, node: Node) -> None:
        builder = current()
        start, stop, step = map(self._uniform, node.args)
        trips = (stop - start + step - 1) // step
        self._hoist(node)
        self._operands.start_stream(node, (start, step), trips)
        self._products.start_loop(node, self._staging.streamed.get(node, ()))
        # Counting trips, not the author's steps, shows that the counter is aligned.
        bounds = (each.node for each in (value(0), trips, value(1)))
        trip = builder.append("loop", INT32, *bounds, detail=node.detail)
        trip.unrolled, trip.location = node.unrolled, node.location
        integers.bounded(trip, 0, max(node.detail - 1, 0), trips.node)
        trip.block = block = builder.open_block(trip)
        with self._operands.trip(node, (start, step), trips, Value(trip)):
            self._elements.known[node] = (start + Value(trip) * step).node
            self.block(node.bodies[0])
        builder.close_block(block)
        self._operands.end_stream(node)

    def _hoist(self, loop: Node) -> None:
        """Load before a loop what its tiles in registers are combined with on every trip."""
        for node in loop.bodies[0].walk():
            for arg in node.args if node in self._survey.bound and node.op != "tile_dot" else ():
                is_earlier = arg.serial < loop.serial and arg.op != "variable"
                if is_earlier and min(arg.shape) == 1:
                    self._of(arg, arg.shape)

    def branch(self, node: Node) -> None:
        builder = current()
        condition = self._uniform(node.args[0]).node if node.shape == SCALAR else None
        owner = condition and builder.append("branch", None, condition)
        for body in node.bodies:
            block = owner and builder.open_block(owner)
            self.block(body)
            if block:
                builder.close_block(block)

    def leave(self, node: Node) -> None:
        current().append("break", None, self._uniform(node.args[0]).node)

    def reduce(self, node: Node) -> None:
        self._hold(node, reduce_tile(node, self._layout, self._elements, self._scratch))

    def product(self, node: Node) -> None:
        if (held := self._products.lower(node)) is not None:
            self._hold(node, held)


_HANDLERS = {
    **{op: getattr(Lowering, op) for op in ("variable", "read", "assign", "loop", "branch")},
    "break": Lowering.leave,
    "tile_reduce": Lowering.reduce,
    "tile_dot": Lowering.product,
}
