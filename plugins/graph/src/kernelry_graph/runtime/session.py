"""Running a graph."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

import kernelry as kr
from kernelry_graph.errors import GraphError
from kernelry_graph.runtime.description import Port
from kernelry_graph.runtime.executor import Executor
from kernelry_graph.runtime.placement import Placement
from kernelry_graph.runtime.schedule import Schedule
from kernelry_graph.runtime.source import Named, Source, check_fed, is_nullable, is_sequence
from kernelry_graph.runtime.steps import Narrowing
from kernelry_graph.runtime.values import (
    ABSENT,
    STRING,
    Array,
    Key,
    TensorList,
    Value,
    admits,
    as_array,
    each_array,
    shown,
)

T = TypeVar("T")
Feeds: TypeAlias = Sequence[tuple[Named, Any]]

MAX_SCHEDULES = 32


def _check_shape(graph: Source, tensor: Named, sizes: tuple[int, ...], what: str) -> None:
    declared = graph._declared_shape(tensor)
    if declared is not None and not admits(declared, sizes):
        raise GraphError(f"{what} has shape {list(sizes)}, but {shown(declared)} is expected")


def _checked(graph: Source, tensor: Named, value: Any, narrow: Narrowing | None) -> Any:
    what, dtype = f"the feed for {tensor.name!r}", tensor.dtype
    if dtype == STRING:
        raise GraphError(f"{what} would be strings, which are unsupported")
    stays = (
        narrow is not None
        and type(value) is kr.Tensor
        and value.dtype == narrow(value.dtype if dtype is None else dtype)
    )
    checked = value if stays else as_array(value, dtype, what)
    if not is_sequence(tensor):  # Its items may differ from what its file declares.
        _check_shape(graph, tensor, checked.shape, what)
    return checked


def checked_feeds(graph: Source, feeds: Feeds, narrow: Narrowing | None = None) -> dict[Named, Any]:
    """Return the feeds as arrays of their tensors' dtypes, or lists of such, in a fixed order.

    Given a device's `narrow`, tensors that already have the dtype for it stay as they are.
    """
    values: dict[Named, Any] = {}
    for tensor, value in sorted(feeds, key=lambda feed: feed[0].name):
        if tensor in values:
            raise GraphError(f"the feed for {tensor.name!r} is given twice")
        if value is None and is_nullable(tensor):
            values[tensor] = None
        elif not is_sequence(tensor):
            values[tensor] = _checked(graph, tensor, value, narrow)
        elif isinstance(value, list | tuple):
            values[tensor] = [_checked(graph, tensor, each, narrow) for each in value]
        else:
            raise GraphError(
                f"the feed for {tensor.name!r} must be a list of arrays, not {type(value).__name__}"
            )
    return values


def as_value(feed: Any) -> Value:
    """Return a checked feed as it flows between ops."""
    return ABSENT if feed is None else TensorList(tuple(feed)) if isinstance(feed, list) else feed


def _result(tensor: Named, value: Value) -> Any:
    if value is None:
        raise GraphError(f"{tensor.name!r} has no value: it lies on a branch that was not taken")
    if not isinstance(value, TensorList):
        return value
    if not isinstance(tensor, Port):
        raise GraphError(f"{tensor.name!r} is a list of tensors; fetch the op that stacks it")
    return None if value is ABSENT else list(value.items)


def on_host(tensor: Named, placement: Placement, value: kr.Tensor | Array) -> Array:
    """Return a result as an array of its tensor's dtype, which is the caller's to change."""
    if isinstance(value, kr.Tensor):
        return np.asarray(value.numpy(), tensor.dtype)
    return np.array(value, tensor.dtype, order="C")


def on_device(tensor: Named, placement: Placement, value: kr.Tensor | Array) -> kr.Tensor:
    """Return a result in the dtype in which the device holds its tensor's."""
    if not isinstance(value, kr.Tensor):
        return placement.upload(np.asarray(value, tensor.dtype), repr(tensor.name))
    dtype = value.dtype if tensor.dtype is None else placement.narrow(tensor.dtype)
    return value if value.dtype == dtype else kr.astype(value, dtype)


class _Prepared(NamedTuple):
    schedule: Schedule
    executors: dict[Placement, Executor]


class Session:
    """Runs a graph on the active backend, and holds its variables. Threads may share one.

    >>> import kernelry_graph as kg
    >>> graph = kg.Graph()
    >>> x = graph.placeholder("float32", [None], name="x")
    >>> Session(graph).run(graph.add_op("Square", [x]), {"x": [2, 3]})
    array([4., 9.], dtype=float32)
    """

    def __init__(self, graph: Source) -> None:
        self.graph: Any = graph
        self._variables: dict[Key, kr.Tensor] = {}
        self._schedules: dict[Hashable, _Prepared] = {}
        self._placements: dict[str, Placement] = {}
        self._runs_once = False  # `kernelry run` needs nothing prepared for later feeds.
        self._lock = threading.RLock()
        self._update_lock = threading.RLock()

    def run(self, fetches: Any, feeds: Mapping[Any, Any] | None = None) -> Any:
        """Compute what the fetches need and no more, and return arrays in their place.

        `fetches` is a tensor, op or name, or a list or dict of them; an op without outputs gives
        None. Any tensor can be fed. An op sees a variable as it was before the run, unless the op
        depends on an assignment.
        """
        if isinstance(fetches, Mapping):
            return dict(zip(fetches, self.run(list(fetches.values()), feeds), strict=True))
        if not isinstance(fetches, list | tuple):
            return self.run([fetches], feeds)[0]
        if not isinstance(feeds, Mapping | None):
            raise GraphError(f"feeds must be a dict of arrays, not {type(feeds).__name__}")
        wanted = [self.graph._fetch(fetch) for fetch in fetches]
        given = [(self.graph.get_tensor(name), value) for name, value in (feeds or {}).items()]
        results = self._run(wanted, given, on_host)
        return [results.get(each) for each in wanted]

    async def run_async(self, fetches: Any, feeds: Mapping[Any, Any] | None = None) -> Any:
        """Await `run`, which takes place in another thread with this task's backend."""
        return await asyncio.to_thread(self.run, fetches, feeds)

    def plan(self, wanted: Sequence[Any], fed: Sequence[Any]) -> Schedule:
        """Prune the graph and fold its constants, unless that was done for an earlier run."""
        return self._prepared(wanted, fed).schedule

    def _prepared(self, wanted: Sequence[Any], fed: Sequence[Any]) -> _Prepared:
        key = (tuple(wanted), frozenset(fed))
        with self._lock:
            prepared = self._schedules.pop(key, None)
            if prepared is None:
                check_fed(self.graph, *key)
                prepared = _Prepared(self.graph._schedule(*key), {})
            self._schedules[key] = prepared
            if len(self._schedules) > MAX_SCHEDULES:
                del self._schedules[next(iter(self._schedules))]
            return prepared

    def _placement(self) -> Placement:
        name = kr.get_backend()
        with self._lock:
            placement = self._placements.get(name)
            if placement is not None and placement.backend is not kr.find_backend(name):
                for prepared in self._schedules.values():  # The backend was closed and restarted.
                    prepared.executors.pop(placement, None)
                placement = None
            if placement is None:
                placement = self._placements[name] = Placement.active()
            return placement

    def _run(
        self, wanted: Sequence[Any], feeds: Feeds, deliver: Callable[[Named, Placement, Any], T]
    ) -> dict[Any, T]:
        placement = self._placement()
        inputs: dict[Any, Value] = {}
        checked = checked_feeds(self.graph, feeds, placement.narrow)
        for tensor, value in checked.items():
            upload = partial(placement.upload, what=f"the feed for {tensor.name!r}")
            inputs[tensor] = as_value(each_array(upload, value))
        schedule, executors = self._prepared(wanted, list(inputs))
        schedule.check(checked)
        executor = executors.get(placement) or executors.setdefault(
            placement, Executor(schedule, placement, self._expects_lengths(inputs))
        )
        with self._update_lock if schedule.updates else contextlib.nullcontext():
            inputs.update((key, self._read(key, name)) for key, name in schedule.variables.items())
            values = executor.run(inputs)
            self._store(schedule.updates, values[len(schedule.fetches) :], placement)
        return {
            tensor: each_array(partial(deliver, tensor, placement), _result(tensor, value))
            for tensor, value in zip(schedule.fetches, values, strict=False)
        }

    def _expects_lengths(self, fed: Iterable[Named]) -> bool:
        """Say whether later feeds may differ in more than their first axis."""
        shapes = map(self.graph._declared_shape, () if self._runs_once else fed)
        return any(x is None or not all(isinstance(n, int) for n in x[1:]) for x in shapes)

    def _read(self, variable: Key, name: str) -> kr.Tensor:
        if variable not in self._variables:
            raise GraphError(
                f"the variable {name!r} is not initialised; run the graph's initializer() first"
            )
        return self._variables[variable]

    def _store(
        self, names: Mapping[Any, str], values: Sequence[Value], placement: Placement
    ) -> None:
        tensors = {}
        for (variable, name), value in zip(names.items(), values, strict=True):
            if isinstance(value, kr.Tensor | np.ndarray):
                what = f"the value assigned to {name!r}"
                _check_shape(self.graph, variable, value.shape, what)
                tensors[variable] = kr.keep(placement.upload(value, what))
        self._variables.update(tensors)

    def freeze(self, outputs: Sequence[Any]) -> Any:
        """Return a graph of what the outputs need, with the variables' values as constants."""
        return self.graph._frozen(outputs, self.run)

    def close(self) -> None:
        """Let go of the variables and of everything on the devices."""
        with self._lock:
            self._variables, self._schedules, self._placements = {}, {}, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
