"""Works out what a traced tile kernel holds in registers, and chooses its layout."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import kernelry as kr
from kernelry_portable.language.ir import SCALAR, Block, Node
from kernelry_portable.language.tiles.fragments import Fragments
from kernelry_portable.language.tiles.layouts import Layout, tiled

# The elements that a thread should hold. With matrix instructions it needs few other registers.
_IN_REGISTERS, _IN_FRAGMENTS = 32, 160
_MOST_THREADS = 256
_LEAST_SUBGROUPS = 4
# Past this, the program would take minutes to compile, and run from memory.
_MOST_A_THREAD = 1024


class Survey:
    """The nodes of a tile kernel, with each product that is added to something started from it.

    Attributes:
        loops: For each node, the loops around it, from the outermost.
        bound: The tiles that exist only in the kernel's layout, because they depend on a product, a
            reduction or a variable. Any thread can compute any element of the others.
    """

    def __init__(self, body: Block) -> None:
        self.body = body
        self.uses = Counter(arg for node in body.walk() for arg in node.args)
        self.loops: dict[Node, tuple[Node, ...]] = {}
        self.bound: set[Node] = set()
        self._visit(body, ())
        self.nodes = list(body.walk())
        self.products = [node for node in self.nodes if node.op == "tile_dot"]

    def _visit(self, block: Block, loops: tuple[Node, ...]) -> None:
        for node in list(block.nodes):
            for product, start in (node.args, node.args[::-1]) if node.op == "add" else ():
                is_plain = product.op == "tile_dot" and len(product.args) == 2
                is_private = self.uses[product] == 1 and product.block is block
                if is_plain and is_private and product.shape == node.shape:
                    node.op, node.args = product.op, (*product.args, start)
                    node.detail, node.location = product.detail, product.location
                    block.nodes.remove(product)
                    break
            self.loops[node] = loops
            inherits = node.op != "tile_transpose" and not self.bound.isdisjoint(node.args)
            if node.shape != SCALAR and (inherits or is_held(node)):
                self.bound.add(node)
            for body in node.bodies:
                self._visit(body, (*loops, node) if node.op == "loop" else loops)

    def accumulators(self) -> dict[Node, Node]:
        """Return the products that only add to a variable, with that variable."""
        found = {}
        for block in (self.body, *(body for node in self.nodes for body in node.bodies)):
            nodes = block.nodes
            for read, product, assign in zip(nodes, nodes[1:], nodes[2:], strict=False):
                if (read.op, product.op, assign.op) == ("read", "tile_dot", "assign"):
                    is_private = self.uses[read] == self.uses[product] == 1
                    is_chain = product.args[2:] == (read,) and assign.args == (*read.args, product)
                    if is_private and is_chain:
                        found[product] = read.args[0]
        return found

    def choose_layout(
        self,
        offered: Iterable[Fragments],
        proven: Callable[[Fragments], Fragments | None],
        most_threads: int,
        wanted: int | None,
        vectors: tuple[int, int],
    ) -> Layout:
        """Return the layout for `wanted` threads, or as many as suit the tiles.

        `vectors` are the lanes and the registers of a processor, or zeros.

        Raises:
            Declined: If the tiles are too large for the device's groups.
        """
        reduced = [node.args[0] for node in self.nodes if node.op == "tile_reduce"]
        shapes = [node.shape for node in (*self.bound, *reduced)]
        stored = [node.shape for node in self.nodes if node.op == "tile_write"]
        sides = [
            math.gcd(*(shape[axis] for shape in shapes or stored if shape[axis] > 1)) or 1
            for axis in range(2)
        ]
        accumulators = self.accumulators()
        passing = [n.shape for n in (*self.products, *reduced) if n not in accumulators]
        largest = max(map(math.prod, passing if shapes else stored), default=0)
        held = largest + sum(math.prod(n.shape) for n in self.nodes if n.op == "variable")
        most = min(most_threads, wanted or _MOST_THREADS)
        for fragments in offered:
            fits = sides[0] % fragments.rows == sides[1] % fragments.columns == 0
            is_used = any(suits(fragments, n) for n in self.products)
            if fits and is_used and fragments.threads <= most and (form := proven(fragments)):
                least = form.threads * (1 if form.widest else _LEAST_SUBGROUPS)
                threads = wanted or max(held // _IN_FRAGMENTS, least)
                layout = self._grown(Layout(*form.steps(), form), sides, threads, most)
                # Wide ones share out only the rows, which may leave too few threads.
                if not form.widest or 2 * layout.threads > min(threads, most):
                    break
        else:
            layout = self._in_vectors(
                sides, held, min(most_threads, wanted or most_threads), *vectors
            ) or self._in_registers(sides, held, wanted, most)
        each = max((math.prod(node.shape) for node in self.nodes), default=0) // layout.threads
        if max(each, held // layout.threads) > _MOST_A_THREAD:
            raise kr.Declined(
                f"its tiles give each of {layout.threads} threads more than {_MOST_A_THREAD:,}"
                " elements; make them smaller, with sides that are multiples of 16"
            )
        return replace(layout, for_processor=vectors[0] > 0)

    def _in_registers(
        self, sides: Sequence[int], held: int, wanted: int | None, most: int
    ) -> Layout:
        across = [(0, 1 << bit) for bit in range(2) if sides[1] % (2 << bit) == 0]
        down = [(1 << bit, 0) for bit in range(2) if sides[0] % (32 << bit) == 0]
        threads = max(held // (2 * _IN_REGISTERS if held > 8192 else _IN_REGISTERS), 64)
        return self._grown(Layout((), (*across, *down)), sides, wanted or threads, most)

    def _in_vectors(
        self, sides: Sequence[int], held: int, most: int, lanes: int, registers: int
    ) -> Layout | None:
        """Lanes lie along a row, and a vector's share of the sums takes half the registers."""
        if not 0 < lanes <= most or sides[1] % lanes:
            return None
        along = [(0, 1 << bit) for bit in range(lanes.bit_length() - 1)]
        across = [
            (0, lanes << bit)
            for bit in range(registers // 16)
            if sides[1] % (2 * lanes << bit) == 0
        ]
        down = [(1 << bit, 0) for bit in range(2) if sides[0] % (2 << bit) == 0]
        block = Layout(tuple(along), (*across, *down))
        return self._grown(block, sides, held // (registers // 2), most)

    def _grown(self, block: Layout, sides: Sequence[int], threads: int, most: int) -> Layout:
        """Double the blocks along the longer side until there are enough threads."""
        # A subgroup that has whole rows reduces them, and multiplies by them, in its registers.
        keeps_rows = block.fragments is not None and any(
            (node.op == "tile_reduce" and node.detail[0] == 1)
            or (node.op == "tile_dot" and node.args[0] in self.bound)
            for node in self.nodes
        )
        counts = [1, 1]
        while (now := block.threads * math.prod(counts)) < threads and 2 * now <= most:
            left = [side // count for side, count in zip(sides, counts, strict=True)]
            axes = [
                axis
                for axis in range(1 if keeps_rows or block.is_wide else 2)
                if left[axis] % (2 * block.span(axis)) == 0
            ]
            if not axes:
                break
            counts[max(axes, key=left.__getitem__)] *= 2
        return tiled(block, *counts)


def is_held(node: Node) -> bool:
    """Whether a node is computed where it stands, rather than where its elements are needed."""
    if node.op in ("tile_read", "load"):
        memory = node.detail.memory if node.op == "tile_read" else node.detail
        return bool(memory.role == "output")
    return node.op in ("tile_dot", "tile_reduce", "variable", "read")


def suits(fragments: Fragments | None, product: Node) -> bool:
    """Whether a product can be made of these fragments."""
    if fragments is None or kr.dtypes.dtype_name(product.detail) != fragments.dtype:
        return False
    return min(product.shape) > 1 and product.args[0].shape[1] % fragments.depth == 0
