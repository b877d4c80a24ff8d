"""Running a graph."""

import asyncio
import contextlib
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

import kernelry as kr
from kernelry_graph import importing
from kernelry_graph.attributes import STRING, Array, Shape
from kernelry_graph.conversion import as_array
from kernelry_graph.errors import GraphError
from kernelry_graph.execution.evaluation import Key
from kernelry_graph.execution.plan import Plan, make_plan
from kernelry_graph.execution.program import Placement, Program
from kernelry_graph.formats.graph_def import Contents, Node
from kernelry_graph.graph import Graph, Reference, as_node
from kernelry_graph.mapping import Value
from kernelry_graph.operation import Operation, Output
from kernelry_graph.tensor_list import TensorList

MAX_PLANS = 32


def check_shape(tensor: Output, sizes: tuple[int, ...], what: str) -> None:
    """Refuse a value that contradicts the shape that a placeholder or variable declares."""
    declared = tensor.op.attrs.get("shape")
    if isinstance(declared, Shape) and not declared.admits(sizes):
        raise GraphError(f"{what} has shape {list(sizes)}, but {declared} is expected")


def checked_feeds(feeds: Sequence[tuple[Output, Any]]) -> dict[Output, Array]:
    """Return the feeds as arrays of their tensors' dtypes, in the graph's order."""
    arrays = {}
    for tensor, value in sorted(feeds, key=lambda feed: (feed[0].op.position, feed[0].index)):
        what = f"the feed for {tensor.name!r}"
        if tensor in arrays:
            raise GraphError(f"{what} is given twice")
        if tensor.dtype == STRING:
            raise GraphError(f"{what} would be strings, which are unsupported")
        arrays[tensor] = as_array(value, tensor.dtype, what)
        check_shape(tensor, arrays[tensor].shape, what)
    return arrays


def _as_result(tensor: Output, value: Value) -> Array:
    if value is None:
        raise GraphError(f"{tensor.name!r} has no value: it lies on a branch that was not taken")
    if isinstance(value, TensorList):
        raise GraphError(f"{tensor.name!r} is a list of tensors; fetch the op that stacks it")
    if isinstance(value, kr.Tensor):
        return value.numpy().astype(tensor.dtype, copy=False)
    return np.array(value, tensor.dtype, order="C")


class _Prepared(NamedTuple):
    plan: Plan
    programs: dict[Placement, Program]


class Session:
    """Runs a graph on the active backend, and holds its variables. Threads may share one.

    >>> graph = Graph()
    >>> x = graph.placeholder("float32", [None], name="x")
    >>> Session(graph).run(graph.add_op("Square", [x]), {"x": [2, 3]})
    array([4., 9.], dtype=float32)
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._variables: dict[Output, kr.Tensor] = {}
        self._plans: dict[Hashable, _Prepared] = {}
        self._placements: dict[str, Placement] = {}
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
        wanted = [self._fetch(fetch) for fetch in fetches]
        given = [(self.graph.get_tensor(name), value) for name, value in (feeds or {}).items()]
        results = self._run(wanted, checked_feeds(given))
        return [results.get(each) for each in wanted]

    async def run_async(self, fetches: Any, feeds: Mapping[Any, Any] | None = None) -> Any:
        """Await `run`, which takes place in another thread with this task's backend."""
        return await asyncio.to_thread(self.run, fetches, feeds)

    def _fetch(self, reference: Reference) -> Output | Operation:
        op = self.graph.get_op(reference)
        return self.graph.get_tensor(reference) if op.outputs else op

    def plan(self, wanted: Sequence[Output | Operation], fed: Sequence[Output]) -> Plan:
        """Prune the graph and fold its constants, unless that was done for an earlier run."""
        return self._prepared(wanted, fed).plan

    def _prepared(self, wanted: Sequence[Output | Operation], fed: Sequence[Output]) -> _Prepared:
        key = (tuple(wanted), frozenset(fed))
        with self._lock:
            prepared = self._plans.pop(key, None)
            if prepared is None:
                fetches = [each for each in wanted if isinstance(each, Output)]
                targets = [each for each in wanted if isinstance(each, Operation)]
                prepared = _Prepared(make_plan(fetches, targets, key[1]), {})
            self._plans[key] = prepared
            if len(self._plans) > MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            return prepared

    def _placement(self) -> Placement:
        name = kr.get_backend()
        with self._lock:
            placement = self._placements.get(name)
            if placement is not None and placement.backend is not kr.find_backend(name):
                for prepared in self._plans.values():  # The backend was closed and started again.
                    prepared.programs.pop(placement, None)
                placement = None
            if placement is None:
                placement = self._placements[name] = Placement.active()
            return placement

    def _run(
        self, wanted: Sequence[Output | Operation], feeds: dict[Output, Array]
    ) -> dict[Output | Operation, Array]:
        plan, programs = self._prepared(wanted, list(feeds))
        placement = self._placement()
        program = programs.get(placement) or programs.setdefault(
            placement, Program(plan, placement)
        )
        inputs: dict[Key, kr.Tensor] = {
            tensor: placement.upload(value, f"the feed for {tensor.name!r}")
            for tensor, value in feeds.items()
        }
        fetches = [each for each in wanted if isinstance(each, Output)]
        with self._update_lock if plan.updates else contextlib.nullcontext():
            inputs.update((variable, self._read(variable)) for variable in plan.variables)
            values = program.run(inputs)
            self._store(dict(zip(plan.updates, values[len(fetches) :], strict=True)), placement)
        return {
            tensor: _as_result(tensor, value)
            for tensor, value in zip(fetches, values, strict=False)
        }

    def _read(self, variable: Output) -> kr.Tensor:
        if variable not in self._variables:
            raise GraphError(
                f"the variable {variable.op.name!r} is not initialised; "
                "run the graph's initializer() first"
            )
        return self._variables[variable]

    def _store(self, updates: Mapping[Output, Value], placement: Placement) -> None:
        tensors = {}
        for variable, value in updates.items():
            if isinstance(value, kr.Tensor | np.ndarray):
                what = f"the value assigned to {variable.op.name!r}"
                check_shape(variable, value.shape, what)
                tensor = value if isinstance(value, kr.Tensor) else placement.upload(value, what)
                tensors[variable] = kr.keep(tensor)
        self._variables.update(tensors)

    def freeze(self, outputs: Sequence[Reference]) -> Graph:
        """Return a graph of what the outputs need, with the variables' values as constants."""
        names = [self.graph.get_op(output).name for output in outputs]
        nodes = importing.prune([as_node(op) for op in self.graph.ops], names)
        for index, node in enumerate(nodes):
            if node.type == "VariableV2":
                nodes[index] = Node(node.name, "Const", [], {"value": self.run(node.name)})
        frozen = Graph()
        frozen.import_contents(Contents(nodes, {}))
        return frozen

    def close(self) -> None:
        """Let go of the variables and of everything on the devices."""
        with self._lock:
            self._variables, self._plans, self._placements = {}, {}, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
