"""Prints lowered programs as shaders, compiles them, and gives their slots buffers."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelry_portable.language.indexing import ceil_div
from kernelry_portable.language.ir import INT32, Memory, Node, count_trips
from kernelry_portable.planning.costs import Cost, cost_of
from kernelry_portable.planning.lowering import Lowered
from kernelry_portable.planning.passes import Slot, Target
from kernelry_portable.rendering.dialect import Dialect, Listing
from kernelry_portable.runtime.backend import ShaderRuntime
from kernelry_portable.runtime.interface import (
    Binding,
    Buffer,
    ByteRange,
    Launch,
    Limits,
    Scalar,
    Shader,
)
from kernelry_portable.runtime.pacing import LONGEST_SECONDS
from kernelry_portable.runtime.storage import padded_bytes

_MAP_GROUP = 256
# Threads that loop are few and slow, so smaller groups spread them over more of the device.
_LOOPING_MAP_GROUP = 64

_MOST_BUFFERS_TRIED = 512


class Printed(NamedTuple):
    """A shader with everything that its launch needs but the buffers."""

    shader: Shader
    scalars: list[Any]
    grid: tuple[int, ...]
    ranges: list[ByteRange | None]
    slots: list[Slot]
    listing: Listing
    lowered: Lowered
    cost: Cost
    seconds: float = 0.0

    def prepare(self, backend: ShaderRuntime) -> list[Task]:
        program = backend.program(self.shader)
        if self.seconds <= LONGEST_SECONDS or backend.limits.workgroups:
            parts = [program.prepare(self.scalars, self.grid, self.ranges)]
        else:
            most = math.ceil(self.seconds / LONGEST_SECONDS)
            parts = program._prepare_parts(self.scalars, self.grid[0], self.ranges, most)
        return [Task(part, self.slots, self.seconds / len(parts)) for part in parts]


class Task(NamedTuple):
    """A launch, and for each of its bindings a slot or a buffer that never changes.

    Its estimated `seconds` are None for a raw shader.
    """

    launch: Launch
    slots: Sequence[Slot | Buffer]
    seconds: float | None = None


def target_for(dialect: Dialect, limits: Limits) -> Target:
    return Target(limits, dialect._natives, dialect.storages, fragments=dialect.fragments)


def print_launch(lowered: Lowered, dialect: Dialect, limits: Limits) -> Printed:
    """Print a program, and lay its threads out in a grid that the device allows."""
    from kernelry_portable.rendering.renderer import arguments_of, render

    program = lowered.program
    group_size, grid = 1, (program.count, 1)
    is_exact = False
    if limits.workgroups:
        preferred = _LOOPING_MAP_GROUP if count_trips(program.body.nodes) else _MAP_GROUP
        group_size = program.threads or min(preferred, limits.group_size, limits.group_shape[0])
        groups = program.count if program.threads else ceil_div(program.count, group_size)
        rows = ceil_div(groups, limits.groups[0])
        grid = (ceil_div(groups, rows), rows)
        is_exact = rows == 1 and program.threads is not None
    count = None if is_exact else Node("argument", INT32, detail=program.count)
    listing = render(program, dialect, group_size, count)
    shader = Shader(
        dialect.frame(listing),
        tuple(
            Binding(array.name, memory.dtype, memory.role == "output")
            for array, memory in zip(listing.buffers, program.buffers, strict=True)
        ),
        tuple(Scalar(name, np.dtype(dtype)) for name, dtype in listing.scalars),
        (group_size, 1, 1),
        name=lowered.name,
        trusted=True,
        packed=True,
    )
    target = target_for(dialect, limits)
    return Printed(
        shader,
        [node.detail for node in arguments_of(program, count)],
        grid,
        [_byte_range(memory, target) for memory in program.buffers],
        [memory.source.slot for memory in program.buffers],
        listing,
        lowered,
        cost_of(program),
    )


def _byte_range(memory: Memory, target: Target) -> ByteRange | None:
    slot, first = memory.source
    if memory.size == slot.size:
        return None
    itemsize = target.itemsize(slot.dtype)
    return ByteRange(first * itemsize, padded_bytes(memory.size, itemsize))


def seconds_of(task: Task, backend: ShaderRuntime) -> float:
    """Return what a task counts as in a submission."""
    if task.seconds is not None:
        return task.seconds
    return backend._guess_seconds(sum(s.meta.nbytes for s in task.slots if isinstance(s, Slot)))


def place_slots(
    tasks: Sequence[Task], given: Sequence[Slot], backend: ShaderRuntime
) -> tuple[dict[Slot, Buffer | int], list[int]]:
    """Give each slot a buffer. Temporaries that are never needed at the same time share one.

    Returns:
        For each slot the buffer of its table, or a number that counts through `given` and then
        through the scratch buffers; and the bytes of each scratch buffer.
    """
    places: dict[Slot, Buffer | int] = {slot: number for number, slot in enumerate(given)}
    needs = [[s for s in dict.fromkeys(task.slots) if isinstance(s, Slot)] for task in tasks]
    last_use = {slot: step for step, slots in enumerate(needs) for slot in slots}
    places |= {slot: backend.table(slot.table) for slot in last_use if slot.table is not None}
    first_use = {slot: step for step, slots in reversed(list(enumerate(needs))) for slot in slots}
    nbytes = {slot: backend.stored_bytes(slot.meta) for slot in last_use if slot not in places}
    sizes: list[int] = []
    bookings: list[list[tuple[int, int]]] = []
    # The largest come first, so a small tensor that lives long cannot tie up a large buffer.
    for slot in sorted(nbytes, key=lambda slot: -nbytes[slot]):
        span = first_use[slot], last_use[slot]
        smallest_first = range(len(sizes))[: -_MOST_BUFFERS_TRIED - 1 : -1]
        number = next((n for n in smallest_first if _is_free(bookings[n], span)), len(sizes))
        if number == len(sizes):
            sizes.append(nbytes[slot])
            bookings.append([])
        bisect.insort(bookings[number], span)
        places[slot] = len(given) + number
    return places, sizes


def _is_free(booked: list[tuple[int, int]], span: tuple[int, int]) -> bool:
    """Whether a span of steps, ends included, meets none of these sorted and disjoint ones."""
    later = bisect.bisect(booked, span)
    return all(
        end < span[0] or start > span[1] for start, end in booked[max(later - 1, 0) : later + 1]
    )
