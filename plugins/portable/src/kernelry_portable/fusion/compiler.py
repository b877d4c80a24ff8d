"""Turns a record into pre-bound launches over planned buffers."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

import kernelry as kr
from kernelry_portable.fusion.composition import compose, members
from kernelry_portable.fusion.graph import Graph, Renaming, read_record
from kernelry_portable.fusion.grouping import Grouping, Kernel
from kernelry_portable.planning.lowering import lower
from kernelry_portable.planning.passes import Pass, Slot
from kernelry_portable.planning.scheduling import (
    Printed,
    Task,
    place_slots,
    print_launch,
    target_for,
)
from kernelry_portable.runtime.backend import ShaderBackend
from kernelry_portable.runtime.interface import Buffer, Step


def compile_record(record: kr.Record, backend: ShaderBackend) -> kr.Program:
    """Fuse a record's passes, compile them, and bind them to buffers."""
    target = target_for(backend.dialect, backend.limits)
    graph = read_record(record, backend, target)
    grouping = Grouping(graph, target)
    printer = _Printer(graph, grouping, backend)
    pieces: list[Printed | Task] = []
    for kernel in grouping.kernels:
        pieces += kernel.stages[0].tasks or printer.launches(kernel)
    backend.precompile(piece.shader for piece in pieces if isinstance(piece, Printed))
    tasks = [piece if isinstance(piece, Task) else piece.prepare(backend) for piece in pieces]
    return _Replay(backend, graph, tasks)


class _Printer:
    """Prints kernels. The layers of a model repeat theirs, so each pattern is traced once."""

    def __init__(self, graph: Graph, grouping: Grouping, backend: ShaderBackend) -> None:
        self._constants, self._grouping, self._backend = graph.constants, grouping, backend
        self._seen: dict[Hashable, tuple[list[Slot], list[Printed]]] = {}

    def launches(self, kernel: Kernel) -> list[Printed]:
        stages = members(kernel, self._grouping)
        if not stages:
            return []
        uses = [[array.slot for array in (*work.inputs, *work.outputs)] for work in stages.values()]
        slots = list(dict.fromkeys(slot for used in uses for slot in used))
        stored = self._grouping.stored(kernel.stages)
        pattern = (
            tuple((stage.origin, stage in kernel.stages) for stage in stages),
            tuple(slots.index(slot) for used in uses for slot in used),
            tuple((slot in stored, repr(self._constants.get(slot))) for slot in slots),
        )
        if pattern not in self._seen:
            self._seen[pattern] = slots, self._print(kernel, stages.values())
        first_slots, printed = self._seen[pattern]
        renamed = Renaming(zip(first_slots, slots, strict=True))
        return [each._replace(slots=[renamed[slot] for slot in each.slots]) for each in printed]

    def _print(self, kernel: Kernel, passes: Iterable[Pass]) -> list[Printed]:
        dialect, limits = self._backend.dialect, self._backend.limits
        target = target_for(dialect, limits)
        try:
            launches = lower(compose(kernel, self._grouping, self._constants), target)
        except kr.Declined:
            # Together they pass a limit of the device that each alone is known to keep.
            launches = [launch for work in passes for launch in lower(work, target)]
        return [print_launch(launch, dialect, limits) for launch in launches]


class _Replay:
    """Runs tasks. Only the inputs and outputs change between runs; the scratch buffers stay."""

    def __init__(self, backend: ShaderBackend, graph: Graph, tasks: Sequence[Task]) -> None:
        self._backend = backend
        given = set(graph.inputs)
        fresh = [slot for slot in dict.fromkeys(graph.outputs) if slot not in given]
        varying = [*graph.inputs, *fresh]
        self._sizes = [backend.stored_bytes(slot.meta) for slot in fresh]
        places, scratch_sizes = place_slots(tasks, varying, backend)
        self._results = [varying.index(slot) for slot in graph.outputs]
        self._scratch = backend.allocate_all(scratch_sizes)

        def buffer_of(slot: Slot | Buffer) -> Buffer | int:
            place = places[slot] if isinstance(slot, Slot) else slot
            if isinstance(place, int) and place >= len(varying):
                return self._scratch[place - len(varying)]
            return place

        self._run = backend.sequence(
            Step(task.launch, tuple(map(buffer_of, task.slots))) for task in tasks
        )

    def __call__(self, buffers: Sequence[Buffer]) -> Sequence[Buffer]:
        fresh = self._backend.allocate_all(self._sizes)
        varying = [*buffers, *fresh]
        try:
            # Two threads must not interleave their launches on the same scratch buffers.
            with self._backend.lock:
                self._run(*varying)
        except BaseException:
            for buffer in fresh:
                self._backend.release(buffer)
            raise
        return [varying[number] for number in self._results]

    def close(self) -> None:
        while self._scratch:
            self._backend.release(self._scratch.pop())
