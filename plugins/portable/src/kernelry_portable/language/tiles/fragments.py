"""What a dialect says about its matrix instructions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import kernelry as kr

Steps: TypeAlias = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Fragments:
    """A matrix instruction: a subgroup adds [rows, depth] by [depth, columns] to float32 sums.

    With `lanes` and `elements`, threads compute on the sums where they are. Without them, a probe
    finds them on the device, or else the fragments are opaque: sums are read through shared memory.

    Attributes:
        dtype: The name of the operands' dtype: "float16", "bfloat16" or "float32".
        threads: The size of a subgroup, which is a run of neighbouring threads.
        lanes: For each bit of a thread's number in its subgroup, from the lowest, the (rows,
            columns) by which that bit moves the sums that the thread holds.
        elements: The same for each bit of a sum's number in its thread.
        shared_bytes: The shared memory that a group may use, if that is more than the limits say.
        operand_elements: `elements` for a first operand, if they are in another order there; empty
            if its threads do not hold what they do of the sums.
        widest: If not 0, the instruction is wide: it takes fragments side by side, up to this many
            columns, reads its operands from shared memory, and runs while the threads go on.

    >>> Fragments("float16", 16, 16, 16, threads=32).is_opaque
    True
    """

    dtype: str
    rows: int
    columns: int
    depth: int
    threads: int
    lanes: Steps = ()
    elements: Steps = ()
    shared_bytes: int = 0
    operand_elements: Steps | None = None
    widest: int = 0

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise kr.InvalidArgumentError(f"{problem}, unlike in {self}")

    @property
    def is_opaque(self) -> bool:
        return not self.elements

    def steps(self) -> tuple[Steps, Steps]:
        """Return `lanes` and `elements`; if it is opaque, those in which its sums are read."""
        if not self.is_opaque:
            return self.lanes, self.elements
        every, count = self._every_step(), self.threads.bit_length() - 1
        run = min(2, len(every) - count)
        return every[run : run + count], every[:run] + every[run + count :]

    def _every_step(self) -> Steps:
        across, down = (range(n.bit_length() - 1) for n in (self.columns, self.rows))
        return (*((0, 1 << bit) for bit in across), *((1 << bit, 0) for bit in down))

    def _problem(self) -> str | None:
        sides = (self.rows, self.columns, self.depth)
        if self.dtype not in ("float16", "bfloat16", "float32"):
            return 'the dtype of fragments is "float16", "bfloat16" or "float32"'
        if any(n < 1 or n & n - 1 for n in (*sides, self.threads, self.widest or 1)):
            return "the sizes of fragments are powers of two"
        is_square = self.columns == self.depth == 16 <= self.widest
        if self.widest and (self.is_opaque or self.dtype == "float32" or not is_square):
            return "wide fragments have a known layout, 16-bit operands, and 16 columns and depth"
        if min(sides) < (4 if self.dtype == "float32" else 8):
            return "each side of a fragment has at least 16 bytes"
        if 2 * self.threads > self.rows * self.columns:
            return "each thread holds at least two sums"
        if not (self.lanes or self.elements):
            return None
        is_whole = sorted((*self.lanes, *self.elements)) == sorted(self._every_step())
        if not is_whole or 1 << len(self.lanes) != self.threads:
            return "lanes, one for each bit of a thread, and elements name each sum once"
        if self.operand_elements and sorted(self.operand_elements) != sorted(self.elements):
            return "operand_elements are the elements in some order"
        has_pairs = 1 in map(sum, self.elements) or self.lanes[:1] == ((0, 1),)
        return (
            None if has_pairs else "a thread has neighbouring sums, or shares a row with the next"
        )
