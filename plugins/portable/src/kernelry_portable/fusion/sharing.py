"""Lets launches that differ only in their numbers share a program, where that costs no speed.

A model runs one norm or one update at many sizes, and a program can take longer to compile than
all its launches to run. So a number that has differed between two programs that are otherwise the
same becomes an argument. Loops keep their bounds, and launches that are bound by their arithmetic
keep everything.
"""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from kernelry_portable.fusion.printing import Opaque
from kernelry_portable.language.ir import FLOAT32, INT32, UINT32, Memory, Node, Trace
from kernelry_portable.planning.scheduling import Printed, print_launch
from kernelry_portable.runtime.backend import ShaderRuntime

# These are one instruction whether an operand is a literal or an argument.
_INDIFFERENT = frozenset(
    {"add", "subtract", "multiply", "fma", "divide", "min", "max", "select", "and", "shift_right"}
    | {"less", "less_equal", "equal"}
)
_DIVISIONS = ("quotient", "remainder")
# A GPU does about as many in the time that a byte takes to arrive.
_MOST_OPERATIONS_A_BYTE = 8
# So few take less time than a launch.
_FEW_OPERATIONS = 1e7
_MOST_ARGUMENTS = 64
_REMEMBERED_OUTLINES = 1024


class _Site(NamedTuple):
    """An operand that is a literal, and could be an argument."""

    node: Node
    position: int

    @property
    def number(self) -> Any:
        return self.node.args[self.position].detail


class _History(NamedTuple):
    first_numbers: list[str]
    varying: set[int]


class Sharing:
    """The outlines of the programs that one backend has compiled for records."""

    def __init__(self) -> None:
        self._seen: OrderedDict[bytes, _History] = OrderedDict()

    def share(
        self, pieces: Sequence[Printed | Opaque], backend: ShaderRuntime
    ) -> list[Printed | Opaque]:
        """Return launches with the same effect. Their traces are changed in place."""
        dialect, limits = backend.dialect, backend.limits
        light = {p.lowered: p for p in pieces if isinstance(p, Printed) and is_light(p)}
        outlines = {each: _outline(each.program, dialect._natives) for each in light}
        with backend.lock:
            histories = {each: self._note(*outlines[each]) for each in light}
            varying = {each: sorted(histories[each].varying) for each in light}
        shared = {}
        for lowered, piece in light.items():
            sites = [outlines[lowered][1][number] for number in varying[lowered]]
            needed = sum(3 if site.node.op in _DIVISIONS else 1 for site in sites)
            # One scalar is left for a launch that is cut into parts.
            if 0 < needed < min(_MOST_ARGUMENTS, limits.scalars - len(piece.scalars)):
                for site in sites:
                    _pass_as_argument(lowered.program, site)
                shared[lowered] = print_launch(lowered, dialect, limits)
        return [
            shared[p.lowered]._replace(slots=p.slots)
            if isinstance(p, Printed) and p.lowered in shared
            else p
            for p in pieces
        ]

    def _note(self, outline: bytes, sites: list[_Site]) -> _History:
        numbers = [repr(site.number) for site in sites]
        history = self._seen[outline] = self._seen.pop(outline, _History(numbers, set()))
        if len(self._seen) > _REMEMBERED_OUTLINES:
            self._seen.popitem(last=False)
        history.varying.update(k for k, n in enumerate(history.first_numbers) if n != numbers[k])
        return history


def is_light(piece: Printed) -> bool:
    """Whether a launch is bound by memory or by its start, and so may share its program."""
    operations, moved = piece.cost
    return operations <= max(_MOST_OPERATIONS_A_BYTE * moved, _FEW_OPERATIONS) and not any(
        node.unrolled or node.fields for node in piece.lowered.program.body.walk()
    )


def _outline(program: Trace, natives: Container[str]) -> tuple[bytes, list[_Site]]:
    """Return a digest of all of a program but the literals that could be arguments, and those."""
    numbers: dict[Node | Memory, int] = {}
    parts: list[object] = [program.threads, [memory.size for memory in program.shared]]
    sites = []
    for node in program.body.walk():
        detail = node.detail
        if isinstance(detail, Memory):
            detail = numbers.setdefault(detail, len(numbers)), detail.role, detail.dtype.name
        numbers[node] = len(numbers)
        parts.append((node.op, node.dtype, detail, [len(body.nodes) for body in node.bodies]))
        for position, operand in enumerate(node.args):
            if operand.op != "constant":
                parts.append(numbers.setdefault(operand, len(numbers)))
            elif kind := _kind_of(site := _Site(node, position), natives):
                sites.append(site)
                parts.append(kind)
            else:
                parts.append([operand.detail])
    return hashlib.sha256(repr(parts).encode()).digest(), sites


def _kind_of(site: _Site, natives: Container[str]) -> str | None:
    """Return how a literal could become an argument at no cost, if it could."""
    node = site.node
    if node.op in _DIVISIONS and node.dtype == INT32 and site.position == 1:
        if site.number.bit_count() == 1:
            return "shift"
        return "reciprocal" if "multiply_high" in natives else None
    is_scalar = node.args[site.position].dtype in (INT32, UINT32, FLOAT32)
    return "plain" if node.op in _INDIFFERENT and is_scalar else None


def _pass_as_argument(program: Trace, site: _Site) -> None:
    """A division becomes the shift, or the product with a reciprocal, that a compiler makes."""
    node, number = site.node, site.number

    def argument(passed: Any, dtype: Any = INT32) -> Node:
        program.arguments.append(Node("argument", dtype, detail=passed))
        return program.arguments[-1]

    def before(op: str, dtype: Any, *operands: Node) -> Node:
        blocks = (program.body, *(body for each in program.body.walk() for body in each.bodies))
        nodes = next(block.nodes for block in blocks if node in block.nodes)
        nodes.insert(nodes.index(node), made := Node(op, dtype, operands))
        return made

    if node.op not in _DIVISIONS:
        operands = [*node.args]
        operands[site.position] = argument(number, operands[site.position].dtype)
        node.args = tuple(operands)
        return
    dividend, bits = node.args[0], (number - 1).bit_length()
    if number.bit_count() == 1:
        op, operand = ("shift_right", bits) if node.op == "quotient" else ("and", number - 1)
        node.op, node.args = op, (dividend, argument(operand))
        return
    # This is exact for dividends of 31 bits, and they are never negative.
    reciprocal = argument((1 << 31 + bits) // number + 1, UINT32)
    high = before("multiply_high", UINT32, before("bitcast", UINT32, dividend), reciprocal)
    shifting = before("bitcast", INT32, high), argument(bits - 1)
    if node.op == "quotient":
        node.op, node.args = "shift_right", shifting
    else:
        whole = before("multiply", INT32, before("shift_right", INT32, *shifting), argument(number))
        node.op, node.args = "subtract", (dividend, whole)
