"""Going through a schedule's steps, from one place to the next that needs a device's value."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

import kernelry as kr
from kernelry_graph.runtime.evaluation import evaluate, is_skipped
from kernelry_graph.runtime.placement import Placement, Resident
from kernelry_graph.runtime.schedule import UNRECORDED, Schedule
from kernelry_graph.runtime.steps import Role, Step
from kernelry_graph.runtime.values import ABSENT, Array, Key, TensorList, Value


class _Slot(NamedTuple):
    """The key of a list's item that is on the device."""

    owner: Key
    place: int


class Point(NamedTuple):
    """A place in the schedule: what the host knows there, and the keys of the live tensors."""

    position: int
    known: dict[Key, Value]
    live: tuple[Key, ...]

    def values(self, tensors: Sequence[kr.Tensor]) -> dict[Key, Value]:
        """Return all values at this place, given the live tensors."""
        values = dict(self.known)
        lists: dict[Key, dict[int, kr.Tensor]] = {}
        for key, tensor in zip(self.live, tensors, strict=True):
            if isinstance(key, _Slot):
                lists.setdefault(key.owner, {})[key.place] = tensor
            else:
                values[key] = tensor
        for key, filled in lists.items():
            rest = values[key]
            assert isinstance(rest, TensorList)
            values[key] = rest.holding([filled.get(*each) for each in enumerate(rest.items)])
        return values


def point_at(
    schedule: Schedule, position: int, values: Mapping[Key, Value]
) -> tuple[Point, list[kr.Tensor]]:
    """Return a place in the schedule, and its live tensors."""
    known: dict[Key, Value] = {}
    live: dict[Key, kr.Tensor] = {}
    for key, value in values.items():
        if schedule.last_use.get(key, -1) < position:
            continue
        if isinstance(value, kr.Tensor):
            live[key] = value
        elif isinstance(value, TensorList) and value.items:
            items = list(value.items)
            for place, item in enumerate(items):
                if isinstance(item, kr.Tensor):
                    live[_Slot(key, place)], items[place] = item, None
            known[key] = value.holding(items)
        else:
            known[key] = value
    return Point(position, known, tuple(live)), list(live.values())


def _values_to_read(step: Step, values: Mapping[Key, Value]) -> list[Key]:
    roles = zip(step.inputs, step.action.roles, strict=True)
    return [key for key, role in roles if role is Role.CONST and isinstance(values[key], kr.Tensor)]


def read_for(step: Step, values: Mapping[Key, Value]) -> dict[Key, Value]:
    """Fetch from the device the inputs that a step takes as arrays."""
    return {key: np.asarray(values[key]) for key in _values_to_read(step, values)}


def contents(value: Value) -> Hashable:
    """Return all that the host knows of a value, as a key."""
    if isinstance(value, TensorList):
        return value is ABSENT, *map(contents, value.items)
    return (value.shape, value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else None


def _ends_stage(step: Step, values: Mapping[Key, Value]) -> bool:
    if UNRECORDED in values:
        return True
    if is_skipped(step, values):
        return False
    on_device = any(isinstance(values[key], kr.Tensor) for key in step.inputs)
    return on_device and (step.action.reads_values or bool(_values_to_read(step, values)))


class Walk:
    """The steps from one point of a schedule to the next that needs a value from the device."""

    def __init__(self, schedule: Schedule, placement: Placement, start: Point) -> None:
        self._schedule, self._placement, self._start = schedule, placement, start
        self._residents: set[Resident] = set()
        self.narrow = placement.narrow
        self.end = start

    def constant(self, value: Array) -> kr.Tensor:
        """Return a host value on the device, where it stays as long as this walk does."""
        resident = self._placement.resident(value)
        self._residents.add(resident)
        return resident.tensor

    def advance(self, *tensors: kr.Tensor) -> list[kr.Tensor]:
        """Take the live tensors at the start, set `end`, and return the live tensors there."""
        position, values = self._start.position, self._start.values(tensors)
        steps = self._schedule.steps
        # Under kr.debug every run walks, and folds new arrays. The old ones last until the end.
        earlier, self._residents = self._residents, set()
        while position < len(steps) and not _ends_stage(steps[position], values):
            values.update(evaluate(steps[position], values, self))
            self._schedule.release(position, values)
            position = self._schedule.after(position, values)
        earlier.clear()
        self.end, live = point_at(self._schedule, position, values)
        return live


class Unrecorded:
    """Runs steps as they come. The recorded passes before them keep the weights on the device."""

    def __init__(self, placement: Placement) -> None:
        self._placement, self.narrow = placement, placement.narrow

    def constant(self, value: Array) -> kr.Tensor:
        """Return a host value on the device."""
        return self._placement.resident(value).tensor

    def leave_loops(self, schedule: Schedule, position: int, values: dict[Key, Value]) -> int:
        """Run up to the first step outside all loops, and return its position."""
        while position < len(schedule.steps) and (step := schedule.steps[position]).frame:
            if not is_skipped(step, values):
                values |= read_for(step, values)
            values |= evaluate(step, values, self)
            position = schedule.after(position, values)
        del values[UNRECORDED]
        return position
