"""Running a plan on a backend.

With the shapes of the feeds given, shape arithmetic and branches on it are folded, and the
remaining steps are recorded by `kr.jit`. Most plans are then one stage. A step that needs a value
from the device, such as a computed branch condition, ends a stage; the next one is recorded for
that value, and found again by it. Loops are unrolled into the recording, unless their
condition is such a value; each pass is then a stage.
"""

import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

import kernelry as kr
from kernelry_graph.attributes import Array, DType
from kernelry_graph.errors import GraphError
from kernelry_graph.execution.evaluation import Key, Step, evaluate, is_skipped, isolated
from kernelry_graph.execution.plan import Plan
from kernelry_graph.mapping import Value
from kernelry_graph.signature import Role
from kernelry_graph.tensor_list import TensorList

MAX_RECORDINGS = 64  # For each stage of a plan; the least recently used go first.
_NARROWED = {np.dtype("int64"): np.dtype("int32")}


class _Resident:
    """A constant on the device. Holding the array keeps its id from being used again."""

    def __init__(self, array: Array, tensor: kr.Tensor) -> None:
        self.array, self.tensor = array, tensor


class Placement:
    """A backend, with the constants that any of a session's stages keeps on it."""

    def __init__(self, name: str, backend: kr.Backend) -> None:
        self.name, self.backend = name, backend
        self._residents: weakref.WeakValueDictionary[int, _Resident] = weakref.WeakValueDictionary()

    @classmethod
    def active(cls) -> "Placement":
        """Return a new placement on the active backend."""
        name = kr.get_backend()
        backend = kr.find_backend(name)
        assert backend is not None
        return cls(name, backend)

    def narrow(self, dtype: DType) -> DType:
        """Return int32 for int64 on a device without it, and else the dtype itself."""
        return (
            _NARROWED[dtype] if dtype in _NARROWED and not self.backend.has_dtype(dtype) else dtype
        )

    def upload(self, array: Array, what: str) -> kr.Tensor:
        """Return an array as a tensor, narrowed after a range check."""
        narrowed = array.astype(self.narrow(array.dtype), copy=False)
        if narrowed is not array and not np.array_equal(narrowed, array):
            raise GraphError(
                f"{what} has int64 values outside the range of int32, and the backend "
                f"{self.name} has no int64; run the model on a backend that has"
            )
        return kr.asarray(narrowed)

    def resident(self, array: Array) -> _Resident:
        """Return a constant's copy on the device, which lasts while the result is held."""
        resident = self._residents.get(id(array))
        if resident is None:
            tensor = isolated(self.name, lambda: self.upload(array, "a constant"))
            resident = self._residents[id(array)] = _Resident(array, tensor)
        return resident


class _Slot(NamedTuple):
    """The key of a list's item that is on the device."""

    owner: Key
    place: int


class _Point(NamedTuple):
    """A place in the plan: what is known on the host there, and the keys of the live tensors."""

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


def _point(
    plan: Plan, position: int, values: Mapping[Key, Value]
) -> tuple[_Point, list[kr.Tensor]]:
    """Return a place in the plan, and its live tensors."""
    known: dict[Key, Value] = {}
    live: dict[Key, kr.Tensor] = {}
    for key, value in values.items():
        if plan.last_use.get(key, -1) < position:
            continue
        if isinstance(value, kr.Tensor):
            live[key] = value
        elif isinstance(value, TensorList):
            items = list(value.items)
            for place, item in enumerate(items):
                if isinstance(item, kr.Tensor):
                    live[_Slot(key, place)], items[place] = item, None
            known[key] = value.holding(items)
        else:
            known[key] = value
    return _Point(position, known, tuple(live)), list(live.values())


def _values_to_read(step: Step, values: Mapping[Key, Value]) -> list[Key]:
    roles = zip(step.inputs, step.binding.roles, strict=True)
    return [key for key, role in roles if role is Role.CONST and isinstance(values[key], kr.Tensor)]


def _ends_stage(step: Step, values: Mapping[Key, Value]) -> bool:
    if is_skipped(step, values):
        return False
    on_device = any(isinstance(values[key], kr.Tensor) for key in step.inputs)
    return on_device and (step.binding.mapping.reads_values or bool(_values_to_read(step, values)))


class _Walk:
    """The steps from one point of a plan to the next that needs a value from the device."""

    def __init__(self, plan: Plan, placement: Placement, start: _Point) -> None:
        self._plan, self._placement, self._start = plan, placement, start
        self._residents: set[_Resident] = set()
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
        steps = self._plan.steps
        # Under kr.debug every run walks, and folds new arrays. The old ones last until the end.
        earlier, self._residents = self._residents, set()
        while position < len(steps) and not _ends_stage(steps[position], values):
            values.update(evaluate(steps[position], values, self))
            position = self._plan.after(position, values)
        earlier.clear()
        self.end, live = _point(self._plan, position, values)
        return live


class _Stage:
    """A recorded walk. The two are separate so that no cycle keeps device memory alive."""

    def __init__(self, walk: _Walk) -> None:
        self.walk, self.run = walk, kr.jit(walk.advance)
        self.identity = object()  # For the keys of later stages, which must not keep this one.


class Program:
    """A plan on one backend, with its recent stages."""

    def __init__(self, plan: Plan, placement: Placement) -> None:
        self._plan, self._placement = plan, placement
        self._stages: OrderedDict[Hashable, _Stage] = OrderedDict()
        self._depth = 1
        self._lock = threading.Lock()

    def _stage(self, key: Hashable, start: _Point) -> _Stage:
        with self._lock:
            if key not in self._stages:
                self._stages[key] = _Stage(_Walk(self._plan, self._placement, start))
                if len(self._stages) > MAX_RECORDINGS * self._depth:
                    self._stages.popitem(last=False)
            self._stages.move_to_end(key)
            return self._stages[key]

    def run(self, feeds: Mapping[Key, kr.Tensor]) -> list[Value]:
        """Return the plan's results."""
        plan = self._plan
        start = _Point(0, plan.constants, tuple(feeds))
        tensors = list(feeds.values())
        history: Hashable = None
        for depth in itertools.count(1):
            self._depth = max(self._depth, depth)
            stage = self._stage((history, *((each.shape, each.dtype) for each in tensors)), start)
            results = stage.run(*tensors)
            position, values = stage.walk.end.position, stage.walk.end.values(results)
            if position == len(plan.steps):
                break
            step = plan.steps[position]
            found: dict[Key, Value] = {
                key: np.asarray(values[key]) for key in _values_to_read(step, values)
            }
            if step.binding.mapping.reads_values:
                found |= evaluate(step, values | found, stage.walk)
            arrays = [value for value in found.values() if isinstance(value, np.ndarray)]
            history = (stage.identity, *((array.shape, array.tobytes()) for array in arrays))
            values |= found
            if step.binding.mapping.reads_values:
                position = plan.after(position, values)
            start, tensors = _point(plan, position, values)
        return [values[key] for key in plan.results]
