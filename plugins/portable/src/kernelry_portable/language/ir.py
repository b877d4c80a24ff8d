"""The typed IR: nodes in nested blocks, and the memory that they touch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype("bool")
INT32: DType = np.dtype("int32")
UINT16: DType = np.dtype("uint16")
UINT32: DType = np.dtype("uint32")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
INT64: DType = np.dtype("int64")
UINT64: DType = np.dtype("uint64")
FLOAT64: DType = np.dtype("float64")
COMPLEX64: DType = np.dtype("complex64")
COMPLEX128: DType = np.dtype("complex128")

#: The dtype of the real and the imaginary part.
PARTS = {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}
#: By their bytes, the integers that hold the bits of a value.
SIGNED, UNSIGNED = {4: INT32, 8: INT64}, {4: UINT32, 8: UINT64}
#: The dtypes that a value can have.
VALUE_NAMES: dict[DType | None, str] = {
    each: each.name for each in (BOOL, INT32, UINT32, FLOAT32, INT64, UINT64, FLOAT64, *PARTS)
}

RANGES: dict[DType, tuple[int, int]] = {
    np.dtype(name): (int(np.iinfo(name).min), int(np.iinfo(name).max))
    for name in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
}

#: Rows and columns. Outside tile kernels, every value is a scalar.
Shape: TypeAlias = tuple[int, int]
SCALAR: Shape = (1, 1)

LANES = 4
#: No more than 32, so that a ballot is one word. A larger subgroup counts as several.
SUBGROUP_SIZES = (32, 16, 8, 4)
ATOMICS = frozenset({"atomic_add", "atomic_max", "atomic_min"})
WRITES = ATOMICS | {"store", "store4", "store_bits"}
READS = frozenset({"load", "load4", "matrix_address", "matrix_fetch"})
#: The elements that an access touches, where that is more than one.
WIDTHS = {"load4": LANES, "store4": LANES, "matrix_address": 2 * LANES, "matrix_fetch": 2 * LANES}
#: The statements that tiles become in a dialect with matrix instructions.
MATRIX_OPS = frozenset(
    {"matrix_zeros", "matrix_sums", "matrix_element", "matrix_store", "matrix_multiply"}
    | {"matrix_a", "matrix_assign", "matrix_load_a", "matrix_load_b"}
    | {"matrix_address", "matrix_copy", "matrix_commit", "matrix_wait"}
    | {"matrix_fetch", "matrix_put"}
    | {"matrix_begin", "matrix_end", "matrix_finish", "matrix_publish"}
)
# Updating a float is a compare-and-swap loop, in which neighbouring threads take turns.
_ATOMIC_RETRIES = 64
# So is storing a part of a word, for which at most four threads compete.
_SHARERS_RETRIES = 8


class Storage(NamedTuple):
    """How the elements of a tensor lie in a buffer.

    Attributes:
        element: What the buffer is declared as an array of.
        word: The dtype of what a load gives and a store takes.
        format: The `Format` whose codes that array holds; None if it holds the elements.
    """

    element: DType
    word: DType
    format: Any = None


@dataclass(eq=False, slots=True)
class Memory:
    """A flat array: a tensor's buffer, or the shared memory of a group."""

    dtype: DType
    size: int
    role: Literal["input", "output", "shared"]
    storage: Storage
    #: What the launcher binds to it.
    source: Any = None

    @property
    def word(self) -> DType:
        return self.storage.word

    @property
    def length(self) -> int:
        """How many of the storage's elements it has, which is what accesses index."""
        element, _, form = self.storage
        return self.size if form is None else -(-self.size * form.bits // (8 * element.itemsize))


@dataclass(eq=False, slots=True)
class Node:
    """One value, or one statement, which has no dtype.

    Beside the arithmetic of `operations.OPERATIONS`, `op` is one of:

    ================== ========================== ==============================================
    op                 args                       detail
    ================== ========================== ==============================================
    constant, argument                            the number, compiled in or passed at run time
    index, group,                                 (the flat id of the thread in the launch, of
    thread                                        its group, and of the thread in its group)
    element                                       which of the four results that a tail is handed
    assume             value                      (the same value, with a range that is promised)
    load, load4        index, and perhaps a mask  the `Memory`
    quad               an aligned index           (a quarter of it, which load4 and store4 take)
    lane               a load4                    which of the four
    store, store4      index, values              the `Memory`
    store_bits         index, bits to keep, bits  the `Memory`
    atomic_*           index, value               the `Memory`
    variable           initial value
    read, assign       variable, and a new value
    loop               start, stop, step          the most trips; the node itself is the counter
    branch, break      condition
    check              coordinate, size, mask     the axis; only where accesses are checked
    barrier                                       whether it orders shared memory only
    shuffle_xor        int32, bits                (that of the lane that differs by these bits)
    ballot             condition, own lane        (the subgroup's conditions, in the low bits)
    debug              condition, values          what the evaluator calls where it holds
    ================== ========================== ==============================================
    """

    op: str
    dtype: DType | None
    args: tuple[Node, ...] = ()
    detail: Any = None
    serial: int = 0
    #: The range of an integer under this call's arguments.
    low: int = 0
    high: int = 0
    #: Whether that range holds under any arguments, so that using it costs no compilation.
    fixed: bool = True
    #: An int32 as `sum(atom * coefficient) + offset`; None if it is an atom itself.
    terms: dict[Node, int] | None = None
    offset: int = 0
    block: Block | None = None
    bodies: tuple[Block, ...] = ()
    location: str | None = None
    #: Whether a loop is printed as one copy of its body for each trip.
    unrolled: bool = False
    #: Whether it was made under `fast_math`.
    is_fast: bool = False
    #: Its shape in a tile kernel, whose further operations `tiles.tracing` lists.
    shape: Shape = SCALAR
    #: What the template of a matrix instruction is given by name.
    fields: Any = None


@dataclass(eq=False, slots=True)
class Block:
    """Nodes in the order in which they run."""

    nodes: list[Node] = field(default_factory=list)
    is_open: bool = True
    #: Whether this is the root of a tile kernel that is left to NumPy.
    has_tiles: bool = False
    #: In a root, the shared memory that its matrix instructions have been shown to work with.
    shared_bytes: int = 0

    def walk(self) -> Iterator[Node]:
        """Yield every node, those of nested blocks too."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


@dataclass(eq=False, slots=True)
class Trace:
    """A traced launch: `count` groups of `threads`, or `count` lone threads if that is None."""

    body: Block
    count: int
    threads: int | None
    memories: list[Memory]
    arguments: list[Node]
    #: In a part of a launch, the argument that is added to each "index" or "group".
    first: Node | None = None

    @property
    def buffers(self) -> list[Memory]:
        """The memories that the launcher binds: inputs, then outputs."""
        return [m for role in ("input", "output") for m in self.memories if m.role == role]

    @property
    def shared(self) -> list[Memory]:
        return [memory for memory in self.memories if memory.role == "shared"]


def count_trips(nodes: list[Node]) -> int:
    """Return the most that one thread can spend of a driver's loop budget."""
    total = 0
    for node in nodes:
        # Diverging neighbours share the budget, so both arms of a branch count.
        inner = sum(count_trips(body.nodes) for body in node.bodies)
        if node.unrolled:
            total += node.detail * inner
        else:
            total += (node.detail + 1) * (inner + 1) if node.op == "loop" else inner
        if node.op in ATOMICS and node.dtype == FLOAT32:
            total += _ATOMIC_RETRIES
        elif node.op == "store_bits":
            total += _SHARERS_RETRIES
    return total
