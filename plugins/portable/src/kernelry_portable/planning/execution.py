"""Runs the launches of one planned call, on a device or in NumPy."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import kernelry as kr
from kernelry_portable.language.builder import mistake
from kernelry_portable.planning.access import Window
from kernelry_portable.planning.long_launches import tasks_for
from kernelry_portable.planning.lowering import Lowered
from kernelry_portable.planning.passes import Pass, Slot
from kernelry_portable.planning.scheduling import Task, place_slots, seconds_of
from kernelry_portable.planning.tracing import definition_line
from kernelry_portable.runtime.backend import ShaderRuntime
from kernelry_portable.runtime.interface import Buffer, Step
from kernelry_portable.runtime.pacing import LONGEST_SECONDS

if TYPE_CHECKING:
    from kernelry_portable.evaluator import Sanitiser

# A backend may run a sequence with one call, which pays for so many launches once they have come
# so often.
_LEAST_IN_A_SEQUENCE, _RUNS_BEFORE_A_SEQUENCE = 4, 8


@dataclass(frozen=True)
class Planned:
    """A planned call: a slot for each of its tensors, and the work in between."""

    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    passes: Sequence[Pass]
    launches: Sequence[Lowered]
    #: What `autotune` chose among.
    choices: Sequence[str] = ()

    def is_given(self, window: Window) -> bool:
        """Whether part of a slot has its elements before the first launch."""
        return window.slot in self.inputs or window.slot.table is not None


def run_in_numpy(
    planned: Planned, inputs: Sequence[NDArray[Any]], *, check: bool = False
) -> list[NDArray[Any]]:
    """Return the outputs as flat arrays. With `check`, the sanitiser watches the run."""
    from kernelry_portable.evaluator import Sanitiser, garbage, run_program

    sanitiser = Sanitiser(planned.is_given) if check else None
    arrays = {slot: data.reshape(-1) for slot, data in zip(planned.inputs, inputs, strict=True)}

    def array_of(slot: Slot) -> NDArray[Any]:
        if slot not in arrays:
            fresh = garbage if check else np.empty
            arrays[slot] = fresh(slot.size, slot.dtype) if slot.table is None else slot.table
        return arrays[slot]

    for program, *_ in planned.launches:
        buffers = {}
        for memory in program.buffers:
            slot, first = memory.source
            if memory.role == "output" and not array_of(slot).flags.writeable:
                arrays[slot] = arrays[slot].copy()
            buffers[memory] = array_of(slot)[first : first + memory.size]
        run_program(program, buffers, sanitiser)
    if sanitiser:
        _require_written(planned, sanitiser)
    return [array_of(slot) for slot in planned.outputs]


def _require_written(planned: Planned, sanitiser: Sanitiser) -> None:
    from kernelry_portable.evaluator.wording import element_at

    memories = {m.source: m for program, *_ in planned.launches for m in program.buffers}
    for place, slot in enumerate(planned.outputs):
        windows = [window for window in memories if window.slot is slot] or [Window(slot, 0)]
        for window in windows if slot.size else ():
            if (gap := sanitiser.unwritten.first_gap(window)) is not None:
                index = window.first + (gap and element_at(memories[window], gap))
                writers = (w for w in planned.passes if any(a.slot is slot for a in w.outputs))
                raise mistake(
                    f"element {index} of output {place} is never written, and so holds garbage",
                    definition_line(next(writers).body),
                )


def prepare_on_device(
    planned: Planned, backend: ShaderRuntime, several: bool
) -> Callable[..., Any]:
    """Compile the launches. The result takes the flat input buffers and returns the outputs."""
    tasks = tasks_for(planned.launches, backend)
    return bind_tasks(tasks, planned.inputs, planned.outputs, backend, several)


def bind_tasks(
    tasks: Sequence[Task],
    input_slots: Sequence[Slot],
    output_slots: Sequence[Slot],
    backend: ShaderRuntime,
    several: bool,
) -> Callable[..., Any]:
    """As `prepare_on_device`, for compiled launches. Each run takes its scratch from the pool."""
    seconds = [seconds_of(task, backend) for task in tasks]
    fresh = [slot for slot in dict.fromkeys(output_slots) if slot not in input_slots]
    given = [*input_slots, *fresh]
    places, scratch_sizes = place_slots(tasks, given, backend)
    sizes = [*(backend.stored_bytes(slot.meta) for slot in fresh), *scratch_sizes]
    steps = [
        Step(launch, tuple(places[each] if isinstance(each, Slot) else each for each in slots))
        for launch, slots, _ in tasks
    ]
    results = [given.index(slot) for slot in output_slots]

    if len(steps) == len(sizes) == len(fresh) == 1 and not several:
        launch, (*reads, written) = steps[0]
        if written == len(input_slots) and all(entry in range(written) for entry in reads):
            return _single_launch(backend, backend._guarded(launch), sizes[0], reads, seconds[0])

    admit = backend._pacer.admit
    paced = [(backend._guarded(a), b, cost) for (a, b), cost in zip(steps, seconds, strict=True)]
    sequence: Callable[..., None] | None = None
    runs = itertools.count() if len(steps) >= _LEAST_IN_A_SEQUENCE else None

    def run(*inputs: Buffer) -> Any:
        nonlocal sequence
        if runs and next(runs) == _RUNS_BEFORE_A_SEQUENCE:
            with backend.lock:
                sequence = backend._paced(steps, seconds)
        buffers = [*inputs, *backend.allocate_all(sizes)]
        first_released = len(inputs)
        try:
            if sequence:
                with backend.lock:
                    sequence(*buffers)
            else:
                for launch, entries, cost in paced:
                    admit(cost)
                    launch(*[buffers[entry] if type(entry) is int else entry for entry in entries])
            first_released = len(given)
        finally:
            # In this order, the next run finds the same buffers in the same places.
            for buffer in reversed(buffers[first_released:]):
                backend.release(buffer)
        return tuple(buffers[number] for number in results) if several else buffers[results[0]]

    # An input that is updated in place must not be left half updated.
    return run if len(fresh) == len(output_slots) else kr.uninterrupted(run)


def _single_launch(
    backend: ShaderRuntime,
    launch: Callable[..., None],
    nbytes: int,
    order: Sequence[Any],
    seconds: float,
) -> Callable[..., Buffer]:
    """Most calls are one launch into one new buffer, so this path does nothing else."""
    pacer, room = backend._pacer, LONGEST_SECONDS - seconds
    count, first, last = (len(order), order[0], order[-1]) if order else (0, 0, 0)

    def run(*inputs: Buffer) -> Buffer:
        if pacer.waiting <= room:
            pacer.waiting += seconds
        else:
            pacer.admit(seconds)
        result = backend.allocate(nbytes)
        try:
            # Spreading a sequence into a longer one would cost a twentieth of a small call.
            if count == 2:
                launch(inputs[first], inputs[last], result)
            elif count == 1:
                launch(inputs[first], result)
            else:
                launch(*map(inputs.__getitem__, order), result)
        except BaseException:
            backend.release(result)
            raise
        return result

    return run
