"""The state of one trace: it appends nodes, shares equal ones and drops the unused."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_portable.language.ir import (
    FLOAT32,
    FLOAT64,
    INT64,
    MATRIX_OPS,
    PARTS,
    RANGES,
    UINT64,
    WRITES,
    Block,
    DType,
    Memory,
    Node,
    Trace,
)
from kernelry_portable.language.operations import OPERATIONS, compute

# Frames of these files stand between the author's line and a mistake.
OWN_FILES = (str(Path(__file__).parent), inspect.getfile(contextmanager))
_CHECKED = {"barrier", "check", "debug", "tile_write", *MATRIX_OPS - {"matrix_element"}}
_current: ContextVar[Builder | None] = ContextVar("builder", default=None)

#: By operation and NumPy's kind, what builds it from the halves of values that are held as pairs.
#: It takes the result's dtype and the operands. The modules that build on this one fill it.
ON_PAIRS: dict[tuple[str, str], Callable[..., Node]] = {}


class KernelSourceError(kr.KernelryError):
    """A mistake in the body of a portable kernel. The message starts with its file and line."""


def author_location() -> str:
    """Return the file and line of the nearest caller outside the language."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(OWN_FILES):
        frame = frame.f_back
    return "<unknown>" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def mistake(message: str, location: str | None = None) -> KernelSourceError:
    """Return the error for a mistake at the author's line."""
    return KernelSourceError(f"{location or author_location()}: {message}")


def current() -> Builder:
    """Return the builder of the body that is being traced."""
    builder = _current.get()
    if builder is None:
        raise mistake("the kernel language works only inside the body of a portable kernel")
    return builder


class Builder:
    """Collects the nodes of one program.

    Args:
        natives: The optional operations that the target has.
        threads: The size of a group; None for a map kernel.
        specialize: Compile marked numbers in.
        vectorize: Turn loads at provably aligned indices into 4-wide ones.
        locate: Remember the author's line of each access, for bounds checks.
    """

    def __init__(
        self,
        natives: Container[str],
        *,
        threads: int | None = None,
        specialize: bool = False,
        vectorize: bool = False,
        locate: bool = False,
    ) -> None:
        self.natives = natives
        self.threads = threads
        #: What `kp.print` tells of where it is.
        self.id_names: tuple[str, ...] = ("group", "thread") if threads else ("index",)
        self.specialize = specialize
        self.vectorize = vectorize
        self.locate = locate
        #: Which of its element's two words a fragment stores, if that has two.
        self.own_word: Node | None = None
        self.root = Block()
        self.blocks = [self.root]
        self.loops: list[Node] = []
        #: Scratch space that the group helpers reuse.
        self.scratch: dict[Hashable, Any] = {}
        #: For a value that the math library built from simpler ones, the function and its operands.
        self.expansions: dict[Node, tuple[str, tuple[Node, ...]]] = {}
        #: Whether the nodes that are being made are under `fast_math`.
        self.is_fast = False
        #: The Python variable that took a value out of its block, for the error at its use.
        self.strays: dict[Node, str] = {}
        #: By file and line, a warning that is due if the trace succeeds, and the module's globals.
        self.doubts: dict[tuple[str, int], tuple[str, dict[str, Any]]] = {}
        #: The dtypes whose values exist only while tracing, as a "pair" node of their halves.
        self.paired = {*PARTS, *(() if "literal.int64" in natives else (INT64, UINT64))}
        #: What a Python float becomes where it meets no traced value.
        self.real = FLOAT32
        #: For a format and a value that it decoded, the codes.
        self.codes: dict[tuple[Any, Node], tuple[Any, ...]] = {}
        #: Gives the `Input` for the bytes and the dtype of a table. The tracer sets it.
        self.bind_table: Callable[[bytes, DType], Any]
        #: For the atoms and coefficients of an index, the node of their sum.
        self.sums: dict[Hashable, Node] = {}
        #: The int32 constants, which are asked for most of all.
        self.integers: dict[int, Node] = {}
        self._known: dict[Hashable, Node] = {}
        self._serial = 0

    @contextmanager
    def active(self) -> Iterator[Builder]:
        """Make this the builder that the language's functions append to."""
        token = _current.set(self)
        try:
            yield self
        finally:
            # An interrupt can leave this suspended until another trace has begun.
            if _current.get() is self:
                _current.reset(token)

    @contextmanager
    def fast(self, is_fast: bool) -> Iterator[None]:
        """Make nodes with or without `fast_math`."""
        outer, self.is_fast = self.is_fast, is_fast
        try:
            yield
        finally:
            self.is_fast = outer

    @contextmanager
    def precision(self, real: DType) -> Iterator[None]:
        """Let Python's floats become float32 or float64."""
        outer, self.real = self.real, real
        try:
            yield
        finally:
            self.real = outer

    def has(self, op: str, dtype: DType) -> bool:
        """Whether the target has an optional operation on floats of this dtype."""
        return (op if dtype == FLOAT32 else f"{op}.{dtype}") in self.natives

    def leaf(self, op: str, dtype: DType, number: Any, key: Hashable = None) -> Node:
        """Return a constant or an argument, which belongs to no block."""
        # The text tells -0.0 from 0.0, and makes NaN equal to itself.
        key = (op, dtype, repr(number), key)
        node = self._known.get(key)
        if node is None:
            node = self._known[key] = self._create(op, dtype, (), number)
            node.fixed = op == "constant"
            if dtype in RANGES:
                node.low = node.high = number
        return node

    def constant(self, number: Any, dtype: DType) -> Node:
        if dtype.kind == "c":
            halves = (self.constant(part, PARTS[dtype]) for part in (number.real, number.imag))
            return self.pure("pair", dtype, *halves)
        return self.leaf("constant", dtype, number)

    def append(self, op: str, dtype: DType | None, *args: Node, detail: Any = None) -> Node:
        """Append a node that has an effect or depends on one."""
        self.check_visible(*args)
        node = self._create(op, dtype, args, detail)
        node.block = self.blocks[-1]
        node.block.nodes.append(node)
        if self.locate and op not in OPERATIONS:
            node.location = author_location()
        return node

    def pure(self, op: str, dtype: DType, *args: Node, detail: Any = None) -> Node:
        """Return a node that depends on its operands alone: folded, reused or new."""
        key = (op, dtype, args, detail)
        if (node := self._known.get(key)) and node.block and node.block.is_open:
            node.is_fast &= self.is_fast
            return node
        foldable = (op in OPERATIONS or op in ("cast", "bitcast")) and dtype.kind != "c"
        if foldable and all(arg.op == "constant" for arg in args):
            with np.errstate(all="ignore"):
                result = compute(op, dtype, *(np.array(arg.detail, arg.dtype) for arg in args))
            # A Python float would not keep the payload of a NaN.
            if not (op in ("bitcast", "pair") and dtype.kind == "f" and np.isnan(result)):
                return self.constant(result.item(), dtype)
        if args and op != "pair" and (dtype in self.paired or args[-1].dtype in self.paired):
            paired = dtype if dtype in self.paired else args[-1].dtype
            assert paired is not None
            return ON_PAIRS[op, paired.kind](dtype, *args)
        node = self._known[key] = self.append(op, dtype, *args, detail=detail)
        return node

    def spread(self, node: Node, *operands: Node) -> Node:
        """Return a result in the shape of its operands, of which folding may have dropped some."""
        return node

    def note_expansion(self, result: Node, op: str, *args: Node) -> Node:
        """Remember that `result` stands for an operation, so that it can be differentiated."""
        if result.block is not None and all(arg.serial < result.serial for arg in args):
            self.expansions[result] = (op, args)
        return result

    def restart(self) -> list[Node]:
        """Take the top-level nodes out, for a transformation to put back those that it keeps."""
        nodes, self.root.nodes = self.root.nodes, []
        for known in (self._known, self.sums, self.integers):
            known.clear()
        return nodes

    def is_visible(self, node: Node) -> bool:
        return node.block is None or node.block.is_open

    def check_visible(self, *nodes: Node) -> None:
        for node in nodes:
            if node.block is not None and not node.block.is_open:
                stray = f" ({self.strays[node]})" if node in self.strays else ""
                raise mistake(
                    f"this uses a value{stray} that was made inside a loop or branch that has"
                    " ended; carry it out in a kp.var, with `total += ...` or `total.set(...)`"
                )

    def open_block(self, owner: Node) -> Block:
        block = Block()
        owner.bodies += (block,)
        self.blocks.append(block)
        return block

    def check_closed(self, block: Block) -> None:
        """Raise unless all that was opened inside `block` has been closed."""
        if self.blocks[-1] is not block:
            raise mistake(
                "Python's `break` or `return` left this kp.range; use kp.break_if(condition)",
                self.loops[-1].location if self.loops else None,
            )

    def close_block(self, block: Block) -> None:
        self.check_closed(block)
        self.blocks.pop().is_open = False

    def finish(self, count: int) -> Trace:
        """Return the program, without the nodes that no write depends on."""
        self.check_closed(self.root)
        for (file, line), (message, scope) in self.doubts.items():
            shown = scope.setdefault("__warningregistry__", {})
            module = scope.get("__name__", "<string>")
            warnings.warn_explicit(message, UserWarning, file, line, module, shown)
        _prune(self.root)
        nodes = list(self.root.walk())
        memories = {node.detail: None for node in nodes if isinstance(node.detail, Memory)}
        arguments = {arg: None for node in nodes for arg in node.args if arg.op == "argument"}
        return Trace(self.root, count, self.threads, list(memories), list(arguments))

    def _create(self, op: str, dtype: DType | None, args: tuple[Node, ...], detail: Any) -> Node:
        if dtype is not None and dtype == FLOAT64 and "literal.float64" not in self.natives:
            raise kr.Declined("it computes in float64, which the device lacks")
        self._serial += 1
        node = Node(op, dtype, args, detail, self._serial, is_fast=self.is_fast)
        if dtype in RANGES:
            node.low, node.high = RANGES[dtype]
        return node


def _prune(root: Block) -> None:
    """Remove, in place, the nodes that no write, barrier or check depends on."""
    needs: dict[Node, list[Node]] = {}
    pending: list[Node] = []

    def link(block: Block, owner: Node | None, loop: Node | None) -> None:
        for node in block.nodes:
            if owner is not None:
                needs.setdefault(node, []).append(owner)
            if node.op == "assign":
                needs.setdefault(node.args[0], []).append(node)
            elif node.op == "break" and loop is not None:
                needs.setdefault(loop, []).append(node)
            elif node.op in WRITES or node.op in _CHECKED or node.op == "prefetch":
                pending.append(node)
            for body in node.bodies:
                link(body, node, node if node.op == "loop" else loop)

    link(root, None, None)
    live: set[Node] = set()
    while pending:
        node = pending.pop()
        if node not in live:
            live.add(node)
            pending += node.args
            pending += needs.get(node, ())
    for block in [root, *(body for node in root.walk() for body in node.bodies)]:
        block.nodes = [node for node in block.nodes if node in live]
