"""Running steps under `kr.jit`, in stretches between those that cannot be recorded."""

import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

import kernelry as kr
from kernelry_torch.compiler.steps import Step, Values, dense_strides
from kernelry_torch.device import memory
from kernelry_torch.device.strides import extent, slowest_first
from kernelry_torch.fallback import fallbacks

MOST_SIZES = 32
# Recording costs what some tens of calls do, and a growing cache never has one size twice.
SIZES_RECORDED_AT_ONCE = 2
CALLS_BEFORE_RECORDING = 3


class _NeedsValues(Exception):
    """The step at `args[0]` reads a tensor on the host."""


class Body:
    """Steps that add `outputs` to some values.

    Args:
        addressed: The inputs whose storages the steps read by position.
    """

    def __init__(
        self, steps: Sequence[Step], outputs: Collection[Node], addressed: Collection[Node]
    ) -> None:
        self._steps, self._addressed = steps, addressed
        self._last_use = {node: at for at, step in enumerate(steps) for node in step.needs}
        self._last_use.update(dict.fromkeys(outputs, len(steps)))
        self._stretches: dict[str, dict[int, _Stretch]] = {}

    def run(self, values: Values) -> None:
        """Run them all on the active backend."""
        stretches, start = self._stretches.setdefault(kr.get_backend(), {}), 0
        while start < len(self._steps):
            if start not in stretches:
                stretches[start] = self._stretch(start, len(self._steps))
            try:
                stretches[start].run(values)
            except _NeedsValues as found:
                at = start + found.args[0]
                stretches[start] = self._stretch(start, at)
                stretches[at] = self._stretch(at, at)
            else:
                start += len(stretches[start].steps)

    def _stretch(self, start: int, limit: int) -> "_Stretch":
        """The recordable steps before `limit`; or, if there is none, the first step unrecorded."""
        end = next((at for at in range(start, limit) if not self._steps[at].recordable), limit)
        steps = self._steps[start : max(end, start + 1)]
        finished = [
            [node for node in (*step.needs, *step.gives) if self._last_use[node] == at]
            for at, step in enumerate(steps, start)
        ]
        return _Stretch(steps, finished, self._addressed, recordable=end > start)


class _Stretch:
    def __init__(
        self,
        steps: Sequence[Step],
        finished: Sequence[Sequence[Node]],
        addressed: Collection[Node],
        *,
        recordable: bool,
    ) -> None:
        self.steps, self._finished, self._recordable = steps, finished, recordable
        made = dict.fromkeys(node for step in steps for node in step.gives)
        dead = {node for nodes in finished for node in nodes}
        needed = dict.fromkeys(node for step in steps for node in step.needs)
        self.inputs = [node for node in needed if node not in made]
        self.outputs = [node for node in made if node not in dead]
        self._spent = [node for node in self.inputs if node in dead]
        self._addressed = [node in addressed for node in self.inputs]
        self._recordings: dict[Hashable, _Recording] = {}
        self._latest: _Recording | None = None
        self._new_sizes = 0

    def run(self, values: Values) -> None:
        if not self._recordable:
            return self.run_steps(values)
        arguments, key = _taken_apart([values[node] for node in self.inputs], self._addressed)
        recording = self._latest
        if recording is None or recording.key != key:  # Hashing a model's key takes longer.
            self._latest = recording = self._recordings.pop(key, None) or _Recording(self, key)
            self._recordings[key] = recording
            if len(self._recordings) > MOST_SIZES:
                del self._recordings[next(iter(self._recordings))]
        recording.calls += 1
        if self._new_sizes < SIZES_RECORDED_AT_ONCE and recording.calls == 1:
            self._new_sizes += 1
            recording.calls = CALLS_BEFORE_RECORDING
        if recording.calls < CALLS_BEFORE_RECORDING:
            return self.run_steps(values)
        values.update(zip(self.outputs, recording(arguments), strict=True))
        for node in self._spent:
            del values[node]
        return None

    def run_steps(self, values: Values, *, recording: bool = False) -> None:
        for at, (step, finished) in enumerate(zip(self.steps, self._finished, strict=True)):
            before = recording and fallbacks()
            try:
                step.run(values)
            except kr.RecordingError:
                if not recording:
                    raise
                raise _NeedsValues(at) from None
            if recording and fallbacks() != before:
                raise _NeedsValues(at)
            for node in finished:
                del values[node]


class _Recording:
    """A stretch under `kr.jit`, for the inputs that one key describes."""

    def __init__(self, stretch: _Stretch, key: Sequence[Any]) -> None:
        self.calls = 0
        self._stretch, self.key = weakref.proxy(stretch), key
        self._results: list[tuple[Any, Any]] = []
        # kr.jit checks at each call all that a function can reach, but not past a weak reference.
        self._jitted = kr.jit(functools.partial(_compiled_graph, weakref.ref(self)))

    def __call__(self, arguments: Sequence[kr.Tensor]) -> list[Any]:
        made = iter(self._jitted(*arguments))
        return [make(next(made)) if make else other for make, other in self._results]

    def record(self, arguments: Iterator[kr.Tensor]) -> list[kr.Tensor]:
        given = (
            _put_together(self.key[at : at + 3], arguments) for at in range(0, len(self.key), 3)
        )
        values = dict(zip(self._stretch.inputs, given, strict=True))
        self._stretch.run_steps(values, recording=True)
        results = [values[node] for node in self._stretch.outputs]
        pairs = [
            memory.taken_apart(x) if isinstance(x, torch.Tensor) else (None, x) for x in results
        ]
        self._results = [(make, None if make else other) for make, other in pairs]
        return [value for make, value in pairs if make]


def _compiled_graph(recording: Callable[[], Any], /, *arguments: kr.Tensor) -> Any:
    return recording().record(iter(arguments))


def _taken_apart(
    given: list[Any], addressed: list[bool]
) -> tuple[list[kr.Tensor], tuple[Any, ...]]:
    """The values of some inputs, and a key with three items for each, which describe it.

    A view of a whole storage is taken inside the recording, where it fuses. A part is cut out
    before it, or each offset would be recorded.
    """
    arguments, key = [], list[Any]()
    for x, is_addressed in zip(given, addressed, strict=True):
        if not isinstance(x, torch.Tensor):
            key += None, x, repr(x)
            continue
        layout, storage = memory.layout_of(x), memory.storage_of(x)
        held, value = storage.held
        if held == layout:
            key += held, None, 0
        elif held is not None and held[2] == layout[2] and (is_addressed or _spans(x, storage)):
            key += held, layout, x.storage_offset()
        else:
            value = memory.read(x)
            key += (layout[0], dense_strides(layout[0], slowest_first(layout[1])), x.dtype), None, 0
        arguments.append(value)
    return arguments, tuple(key)


def _spans(tensor: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    return bool(extent(tensor.shape, tensor.stride()) * tensor.element_size() == storage.nbytes())


def _put_together(described: Sequence[Any], arguments: Iterator[kr.Tensor]) -> Any:
    held, view, offset = described
    if held is None:
        return view
    shape, strides, dtype = held[:3]
    whole = memory.allocation(tuple(shape), strides, dtype)(next(arguments))
    if view is None:
        return whole
    tensor = whole.as_strided(view[0], view[1], offset)
    tensor = tensor.conj() if view[3] else tensor
    return torch._neg_view(tensor) if view[4] else tensor
