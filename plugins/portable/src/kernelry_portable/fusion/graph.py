"""A record as one list of stages over slots: passes, which can fuse, and finished launches."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import kernelry as kr
from kernelry_portable.fusion.profiles import Profile, profile
from kernelry_portable.kernel_function import PortableKernel
from kernelry_portable.language.indexing import ceil_div
from kernelry_portable.language.ir import INT32, LANES, Trace
from kernelry_portable.planning.lowering import copy_element
from kernelry_portable.planning.passes import Array, Pass, Slot, Target, map_arguments
from kernelry_portable.planning.scheduling import Task
from kernelry_portable.runtime.backend import ShaderRuntime
from kernelry_portable.runtime.interface import Buffer, Launches

# Native kernels that take tails are products, which unroll the stores of a thread's whole tile.
_NATIVE_STORE_SITES = 64


class Native(NamedTuple):
    """The launches of a native kernel, which equal calls share, and this call's inputs."""

    launches: Launches
    inputs: Sequence[Slot]


@dataclass(eq=False)
class Stage:
    """A pass with its profile, or tasks that are opaque to fusion.

    Attributes:
        reads: The slots that it binds and does not create.
        writes: The slots that it creates or updates.
        origin: The pass of a plan that `work` is a use of. Equal calls share it.
        native: What the tasks were made from, if they can take a tail.
    """

    reads: set[Slot]
    writes: list[Slot]
    work: Pass | None = None
    profile: Profile | None = None
    origin: Pass | None = None
    tasks: Sequence[Task] = ()
    native: Native | None = None

    @property
    def store_sites(self) -> Mapping[Slot, int]:
        """For each output that can take a tail, how many copies of it the program would hold."""
        if self.native is not None:
            return dict.fromkeys(self.writes, _NATIVE_STORE_SITES)
        return {} if self.profile is None else self.profile.store_sites


@dataclass
class Graph:
    """Stages in the order in which they were recorded.

    Attributes:
        constants: The value of each one-element slot that is known now.
        updated: The slots that some stage changes in place.
    """

    inputs: list[Slot]
    outputs: list[Slot] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    constants: dict[Slot, Any] = field(default_factory=dict)
    updated: set[Slot] = field(default_factory=set)


def read_record(record: kr.Record, backend: ShaderRuntime, target: Target) -> Graph:
    """Return the stages of a record."""
    return _Reader(record, backend, target).read()


class _Reader:
    def __init__(self, record: kr.Record, backend: ShaderRuntime, target: Target) -> None:
        self.record, self.backend, self.target = record, backend, target
        self.slots = {value: _slot_for(record.metas[value]) for value in record.inputs}
        self.graph = Graph(list(self.slots.values()))
        self.profiles: dict[Pass, Profile] = {}
        self.last_use = {value: n for n, step in enumerate(record.steps) for value in step.inputs}
        protected = [*record.outputs, *(v for v in record.inputs if v not in record.donated)]
        self.last_use |= dict.fromkeys(protected, len(record.steps))

    def read(self) -> Graph:
        for value, array in self.record.constants.items():
            if array.size == 1:
                self.graph.constants[self.slots[value]] = array.item()
        for position, step in enumerate(self.record.steps):
            outputs = self.add_step(step, self.inputs_of(step, position))
            self.slots.update(zip(step.outputs, outputs, strict=True))
        self.graph.outputs = [self.slots[value] for value in self.record.outputs]
        return self.graph

    def inputs_of(self, step: kr.Step, position: int) -> list[Slot]:
        inputs = [self.slots[value] for value in step.inputs]
        # The engine cannot know which values share a slot because a plan returned its input.
        for value, _ in step.donations:
            slot = self.slots[value]
            sharers = (other for other, each in self.slots.items() if each is slot)
            if inputs.count(slot) > 1 or any(self.last_use.get(v, 0) > position for v in sharers):
                inputs[step.inputs.index(value)] = self.add_copy(slot)
        return inputs

    def add_step(self, step: kr.Step, inputs: list[Slot]) -> list[Slot]:
        kernel, call = step.kernel_func, step.call
        if call.spec.view:
            return inputs[:1]
        if kernel is None:
            return [self.add_copy(inputs[0])]
        outputs = [_slot_for(meta) for meta in call.outputs]
        if not any(slot.size for slot in outputs):
            return outputs
        if isinstance(kernel, PortableKernel):
            planned = kernel.planned(call)
            renamed = Renaming(zip(planned.inputs, inputs, strict=True))
            programs = {each.whole: each.program for each in planned.launches}
            for work in planned.passes:
                self.add_pass(work, renamed, programs.get(work))
            return [renamed[slot] for slot in planned.outputs]
        slots, native = [*inputs, *outputs], None
        if hasattr(kernel, "plan"):
            launches: Launches = kernel.plan(call)
            tasks = tasks_of(launches, slots)
            if launches.with_tail and len(outputs) == 1 and not step.donations:
                native = None if outputs[0].size % LANES else Native(launches, inputs)
        else:
            tasks = [Task(functools.partial(_run_unplanned, self.backend, step), slots)]
        overwritten = [inputs[step.inputs.index(value)] for value, _ in step.donations]
        self.graph.updated.update(overwritten)
        writes = [*outputs, *overwritten]
        self.graph.stages.append(Stage(set(inputs), writes, tasks=tasks, native=native))
        return outputs

    def add_copy(self, slot: Slot) -> Slot:
        source, result = Array.fresh(slot.meta), Array.fresh(slot.meta)
        renamed = Renaming({source.slot: slot})
        self.add_pass(Pass("Copy", copy_element, [source], {}, [result]), renamed)
        return renamed[result.slot]

    def add_pass(self, original: Pass, renamed: Renaming, program: Trace | None = None) -> None:
        if original.is_empty:
            return
        if original not in self.profiles:
            self.profiles[original] = profile(original, self.target, program)
        work = replace(
            original,
            arguments=map_arguments(renamed.array, original.arguments),
            outputs=[renamed.array(array) for array in original.outputs],
            updated=[renamed[slot] for slot in original.updated],
            specialize=True,
        )
        self.graph.updated.update(work.updated)
        reads = {*(array.slot for array in work.inputs), *work.updated}
        writes = [array.slot for array in work.outputs]
        self.graph.stages.append(
            Stage(reads, writes, work, self.profiles[original].renamed(renamed), original)
        )


class Renaming(dict[Slot, Slot]):
    """Gives each use of a plan slots of its own."""

    def __missing__(self, slot: Slot) -> Slot:
        return self.setdefault(slot, replace(slot))

    def array(self, array: Array) -> Array:
        return Array(array.shape, self[array.slot])


def tasks_of(launches: Launches, given: Sequence[Slot]) -> list[Task]:
    """Return launches as tasks over these slots, and new ones for their temporaries."""
    slots = [*given, *(Slot(INT32, ceil_div(nbytes, 4)) for nbytes in launches.scratch_bytes)]
    return [
        Task(launch, [slots[each] if isinstance(each, int) else each for each in buffers])
        for launch, buffers in launches.steps
    ]


def _slot_for(meta: kr.Meta) -> Slot:
    return Slot(meta.dtype, meta.size)


def _run_unplanned(backend: ShaderRuntime, step: kr.Step, *buffers: Buffer) -> None:
    """Run a kernel that allocates for itself, and move its results to their planned buffers."""
    assert step.run is not None
    inputs, planned = buffers[: len(step.inputs)], buffers[len(step.inputs) :]
    returned = step.run(*inputs)
    results = returned if step.call.several else [returned]
    for result, place, meta in zip(results, planned, step.call.outputs, strict=True):
        if meta.size:
            backend.copy_words(result, place, ceil_div(backend.stored_bytes(meta), 4))
    for result in set(results).difference(inputs):
        backend.release(result)
