"""Turns a record into pre-bound launches over planned buffers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence

import kernelry as kr
from kernelry_portable.fusion.bundling import bundle, is_alone
from kernelry_portable.fusion.families import Families, family_of
from kernelry_portable.fusion.graph import Graph, read_record
from kernelry_portable.fusion.grouping import Grouping, Kernel
from kernelry_portable.fusion.printing import Opaque, Printer
from kernelry_portable.fusion.sharing import Sharing, is_light
from kernelry_portable.kernel_function import PortableKernel
from kernelry_portable.planning.execution import bind_tasks
from kernelry_portable.planning.long_launches import timed_parts
from kernelry_portable.planning.passes import Slot
from kernelry_portable.planning.proven import target_of
from kernelry_portable.planning.scheduling import Printed, Task, place_slots, seconds_of
from kernelry_portable.runtime.backend import ShaderRuntime
from kernelry_portable.runtime.interface import Buffer, Step
from kernelry_portable.runtime.lifetimes import without_collections
from kernelry_portable.runtime.scratch import Scratch

# So few gain nothing from being bound ahead, which would take scratch of their own.
_FEW_LAUNCHES = 12


@without_collections
def compile_record(
    record: kr.Record, backend: ShaderRuntime, families: Families, sharing: Sharing
) -> kr.Program:
    """Fuse a record's passes, compile them, and bind them to buffers."""
    target = target_of(backend)
    graph = read_record(record, backend, target)
    with backend.lock:
        families.loosen(record, graph)
    pieces = _compiled(graph, Grouping(graph, target), backend, sharing)
    tasks: list[Task] = []
    for piece in pieces:
        tasks += piece.prepare(backend) if isinstance(piece, Printed) else piece.tasks
    if record.eager and len(tasks) <= _FEW_LAUNCHES:
        return _Launches(backend, graph, tasks)
    # A kernel that allocates for itself may run another replay in the middle of this one.
    is_planned = all(
        step.kernel_func is None
        or step.call.spec.view
        or isinstance(step.kernel_func, PortableKernel)
        or hasattr(step.kernel_func, "plan")
        for step in record.steps
    )
    return _Replay(backend, graph, tasks, family_of(record) if is_planned else object())


def _compiled(
    graph: Graph, grouping: Grouping, backend: ShaderRuntime, sharing: Sharing
) -> list[Printed | Opaque]:
    """Return the launches in order.

    A program's build starts as soon as neither sharing nor bundling can change it any more.
    """
    printer = Printer(grouping, graph.constants, backend)

    def timed(piece: Printed | Opaque) -> Sequence[Printed | Opaque]:
        return timed_parts(piece, backend) if isinstance(piece, Printed) else [piece]

    def start_alone(pieces: Iterable[Printed | Opaque]) -> None:
        for piece in pieces:
            if isinstance(piece, Printed) and is_alone(piece, backend):
                start(piece.shader)

    def finished(kernels: Iterable[Kernel]) -> dict[Kernel, list[Printed | Opaque]]:
        printed = {}
        for kernel in kernels:
            printed[kernel] = printer.launches(kernel)
            heavy = (p for p in printed[kernel] if isinstance(p, Printed) and not is_light(p))
            start_alone(part for piece in heavy for part in timed(piece))
        shared = iter(sharing.share([*itertools.chain(*printed.values())], backend))
        parts = {
            k: [part for _ in own for part in timed(next(shared))] for k, own in printed.items()
        }
        start_alone(itertools.chain(*parts.values()))
        return parts

    with backend._building() as start:
        launches = finished(each for each in grouping.kernels if not each.stages[0].native)
        printer.join_tails(grouping.kernels)
        launches |= finished(each for each in grouping.kernels if each.stages[0].native)
        ordered = [piece for kernel in grouping.kernels for piece in launches[kernel]]
        pieces = bundle(ordered, {*graph.inputs, *graph.outputs}, backend)
        for piece in pieces:
            if isinstance(piece, Printed):
                start(piece.shader)
    return pieces


class _Launches:
    """Runs tasks as a single kernel's are run."""

    def __init__(self, backend: ShaderRuntime, graph: Graph, tasks: Sequence[Task]) -> None:
        self._several = len(graph.outputs) != 1
        self._run = bind_tasks(tasks, graph.inputs, graph.outputs, backend, self._several)

    def __call__(self, buffers: Sequence[Buffer]) -> Sequence[Buffer]:
        return self._run(*buffers) if self._several else (self._run(*buffers),)

    def close(self) -> None:
        """It holds no buffer."""


class _Replay:
    """Runs tasks. The scratch buffers are bound ahead, and shared within a family of replays."""

    def __init__(
        self, backend: ShaderRuntime, graph: Graph, tasks: Sequence[Task], family: Hashable
    ) -> None:
        self._backend = backend
        given = set(graph.inputs)
        fresh = [slot for slot in dict.fromkeys(graph.outputs) if slot not in given]
        varying = [*graph.inputs, *fresh]
        self._sizes = [backend.stored_bytes(slot.meta) for slot in fresh]
        places, self._scratch_sizes = place_slots(tasks, varying, backend)
        self._results = [varying.index(slot) for slot in graph.outputs]
        self._steps = [
            Step(launch, tuple(places[each] if isinstance(each, Slot) else each for each in slots))
            for launch, slots, _ in tasks
        ]
        self._seconds = [seconds_of(task, backend) for task in tasks]
        self._varying = len(varying)
        self._family = family
        self._scratch: Scratch
        self._seen: list[Buffer] | None = None
        self._bound: list[Buffer] | None = None
        self._run: Callable[..., None]
        try:
            with backend.lock:
                self._bind()
        except BaseException:
            self.close()
            raise

    @kr.uninterrupted
    def _bind(self) -> None:
        self._scratch = self._backend._scratches.reserve(
            self._family, id(self), self._scratch_sizes
        )
        buffers = self._scratch.buffers[: len(self._scratch_sizes)]
        if buffers != self._bound:
            entries: list[Buffer | int] = [*range(self._varying), *buffers]
            steps = [
                Step(launch, tuple(entries[p] if isinstance(p, int) else p for p in places))
                for launch, places in self._steps
            ]
            self._run, self._bound = self._backend._paced(steps, self._seconds), buffers
        self._seen = self._scratch.buffers

    def __call__(self, buffers: Sequence[Buffer]) -> Sequence[Buffer]:
        fresh = self._backend.allocate_all(self._sizes)
        varying = [*buffers, *fresh]
        try:
            # Two threads must not interleave their launches on the same scratch buffers.
            with self._backend.lock:
                if self._seen is not self._scratch.buffers:
                    self._bind()
                self._run(*varying)
        except BaseException:
            for buffer in fresh:
                self._backend.release(buffer)
            raise
        return [varying[number] for number in self._results]

    @kr.uninterrupted
    def close(self) -> None:
        with self._backend.lock:
            self._backend._scratches.cancel(self._family, id(self))
