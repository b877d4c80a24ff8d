"""What a pass costs and how it uses its slots, which is all that fusion decides by."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kernelry_portable.language.builder import current
from kernelry_portable.language.formats import Storages, in_words, plain, word_of
from kernelry_portable.language.integers import form
from kernelry_portable.language.ir import (
    READS,
    WIDTHS,
    WRITES,
    Block,
    DType,
    Node,
    Storage,
    Trace,
    count_trips,
)
from kernelry_portable.language.operations import OPTIONAL
from kernelry_portable.planning.passes import Pass, Slot, Target
from kernelry_portable.planning.tracing import Tracer

_FREE = frozenset({"index", "assume", "lane", "bitcast", "read", "store", "store4"})
_SLOW = (OPTIONAL.keys() - {"fma", "isnan", "ceil", "trunc", "rint"}) | {"exp", "divide", "sqrt"}
_SLOW_COST = 8
# With its sizes compiled in, a program may lose a branch or a load. A long one hardly changes.
_LONGEST_TRACED_AGAIN = 400


class Usage(NamedTuple):
    """How a pass reads one slot.

    Attributes:
        elements: At most how many elements it loads in all, with repeats.
        sites: In how many places of its text.
        is_aligned: Whether each output element needs only the element of the same index.
    """

    elements: float
    sites: int
    is_aligned: bool

    def joined(self, other: Usage | None) -> Usage:
        if other is None:
            return self
        if self.is_aligned and other.is_aligned:
            return self
        return Usage(self.elements + other.elements, self.sites + other.sites, False)


@dataclass
class Profile:
    """The cost of a pass, together with whatever has been inlined into it.

    Attributes:
        threads: How many the launch has in all.
        cost: Roughly the instructions in its text.
        store_sites: For each output that is only ever stored to, in how many places.
    """

    threads: int
    cost: int = 0
    has_loops: bool = False
    reads: dict[Slot, Usage] = field(default_factory=dict)
    store_sites: dict[Slot, int] = field(default_factory=dict)

    def add_read(self, slot: Slot, usage: Usage) -> None:
        self.reads[slot] = usage.joined(self.reads.get(slot))

    def renamed(self, names: Mapping[Slot, Slot]) -> Profile:
        stores = {names[slot]: sites for slot, sites in self.store_sites.items()}
        twin = Profile(self.threads, self.cost, self.has_loops, {}, stores)
        for slot, usage in self.reads.items():
            twin.add_read(names[slot], usage)
        return twin

    def with_inlined(self, slot: Slot, producer: Profile) -> Profile:
        """Return this profile once the elements of `slot` are computed where they are read."""
        twin = replace(self, reads=dict(self.reads))
        usage = twin.reads.pop(slot)
        twin.cost += usage.sites * producer.cost
        for source, inner in producer.reads.items():
            elements = usage.elements * inner.elements / slot.size
            is_aligned = usage.is_aligned and inner.is_aligned
            twin.add_read(source, Usage(elements, usage.sites * inner.sites, is_aligned))
        return twin


class _AsTheyAre(Storages):
    """An access for each element, or for each word of one whose value is a pair."""

    def of(self, dtype: DType) -> Storage:
        return in_words(dtype) if word_of(dtype) in current().paired else plain(dtype)


def _trace(work: Pass, target: Target, planned: Trace | None) -> Trace:
    """Trace a pass as if no tensor outgrew a binding or was encoded, unless its plan has."""
    if planned and sum(1 for _ in planned.body.walk()) > _LONGEST_TRACED_AGAIN:
        whole = (
            m.storage == plain(m.dtype) and m.size == m.source.slot.size for m in planned.buffers
        )
        if all(whole):
            return planned
    limits = replace(target.limits, binding_bytes=1 << 40)
    roomy = replace(target, limits=limits, storages=_AsTheyAre())
    tracer = Tracer(replace(work, specialize=True), roomy)
    return tracer.group() if work.threads else tracer.map(work.outputs, range(work.outputs[0].size))


def profile(work: Pass, target: Target, planned: Trace | None = None) -> Profile:
    """Sum up what a pass does. `planned` is its program, if it has just one."""
    program, size = _trace(work, target, planned), int(work.outputs[0].size)
    threads = program.count * (program.threads or 1)
    result = Profile(threads, has_loops=count_trips(program.body.nodes) > 0)
    read_back: set[Slot] = set(work.updated)

    def note_access(node: Node, repeats: int) -> None:
        slot, width = node.detail.source.slot, WIDTHS.get(node.op, 1)
        terms, offset = form(node.args[0])
        words_each = max(node.detail.length // max(node.detail.size, 1), 1)
        if node.op in ("store", "store4"):
            if offset % words_each == 0:
                result.store_sites[slot] = result.store_sites.get(slot, 0) + width
            return
        read_back.add(slot)
        follows_index = [(atom.op, k) for atom, k in terms.items()] == [("index", words_each)]
        is_own = node.op == "load" and ((follows_index and 0 <= offset < words_each) or size == 1)
        is_aligned = is_own and not work.threads and slot.size == size
        result.add_read(slot, Usage(repeats * width, width, is_aligned))

    def visit(block: Block, repeats: int) -> None:
        for node in block.nodes:
            result.cost += 0 if node.op in _FREE else _SLOW_COST if node.op in _SLOW else 1
            if node.op in READS | WRITES and node.detail.role != "shared":
                note_access(node, repeats)
            for body in node.bodies:
                visit(body, repeats * (node.detail if node.op == "loop" else 1))

    visit(program.body, threads)
    result.store_sites = {s: n for s, n in result.store_sites.items() if s not in read_back}
    return result
