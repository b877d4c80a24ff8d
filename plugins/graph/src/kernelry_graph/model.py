"""A frozen model: a graph with its inputs and outputs."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import kernelry as kr
from kernelry_graph import importing
from kernelry_graph.attributes import LIST_DTYPES, STRING, Array
from kernelry_graph.errors import GraphError, ModelFileError
from kernelry_graph.execution.plan import check_fed, needed_ops
from kernelry_graph.formats.files import read_model
from kernelry_graph.formats.graph_def import FREEZE_ADVICE
from kernelry_graph.graph import Graph
from kernelry_graph.inlining import is_inlined
from kernelry_graph.operation import Operation, Output
from kernelry_graph.session import Session, checked_feeds

_NEVER_OUTPUTS = ("Const", "Placeholder", "PlaceholderWithDefault")


def _sink_outputs(graph: Graph) -> list[Output]:
    """The results of the sinks, without the unused ends of branches, loops and functions."""
    branches: set[Operation] = set()
    for op in graph.ops:
        rejoins = op.type in ("Merge", "Exit")
        if op.type == "Switch" or not (rejoins or branches.isdisjoint(op.predecessors)):
            branches.add(op)
    sinks = [op for op in graph.list_sink_ops() if op.outputs and op.type not in _NEVER_OUTPUTS]
    sinks = [op for op in sinks if op.output.dtype not in LIST_DTYPES]
    loose = {op for op in sinks if op in branches or op.type == "Exit" or is_inlined(op.name)}
    return [
        output
        for op in [op for op in sinks if op not in loose] or sinks
        for output in (
            op.outputs[:1] if op.type.startswith(("Merge", "FusedBatchNorm")) else op.outputs
        )
    ]


def output_names(outputs: str | Sequence[str]) -> list[str]:
    """Return one name or several as a list."""
    names = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    for name in names:
        if not isinstance(name, str):
            raise GraphError(f"an output's name must be a string, not {name!r:.80}")
    return [str(name) for name in names]


class Model:
    """A graph without variables, ready to run on any backend. Threads may share one.

    Attributes:
        inputs: The names of the placeholders, such as `"x:0"`.
        optional_inputs: The names of those that have a default.
        outputs: The names of what `run` returns unless it is asked for others.
        aliases: The signature's keys, which also serve as names, and the tensors they stand for.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: str | Sequence[str] | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self.graph, self.aliases = graph, dict(aliases or {})
        fetches = (
            _sink_outputs(graph) if outputs is None else [*map(self._output, output_names(outputs))]
        )
        if not fetches:
            raise GraphError("the graph has no output, only constants, placeholders and no-ops")
        self.outputs = [tensor.name for tensor in fetches]
        self.inputs, self.optional_inputs = (
            [op.output.name for op in graph.list_ops_of_type(type)]
            for type in ("Placeholder", "PlaceholderWithDefault")
        )
        needed = needed_ops(fetches, ())
        self._required = [op.output for op in needed if op.type == "Placeholder"]
        for op in needed:
            if op.type == "VariableV2":
                raise GraphError(
                    f"the graph isn't frozen: {op.name!r} is a variable, whose value the file "
                    f"doesn't hold; use Session.freeze, or {FREEZE_ADVICE}"
                )
            if op.type == "Placeholder" and op.output.dtype == STRING:
                raise GraphError(f"the input {op.name!r} takes strings, which are unsupported")
        self.session = Session(graph)
        self.session.plan(fetches, self._required)

    @property
    def nbytes(self) -> int:
        """The size of the weights."""
        return sum(op.attrs["value"].nbytes for op in self.graph.list_ops_of_type("Const"))

    def tensor(self, name: str) -> Output:
        """Return the tensor, with its dtype and shape, of a name or a signature's key."""
        return self.graph.get_tensor(self.aliases.get(name, name))

    def _output(self, name: str) -> Output:
        try:
            return self.tensor(name)
        except GraphError as error:
            raise GraphError(f"unknown output {name!r}: {error}") from None

    def _feeds(self, feeds: Mapping[str, Any]) -> list[tuple[Output, Any]]:
        if not isinstance(feeds, Mapping):
            raise GraphError(
                f"feeds must be a dict with the keys {self.inputs}, not {type(feeds).__name__}"
            )
        resolved = []
        for name, value in feeds.items():
            try:
                resolved.append((self.tensor(name), value))
            except GraphError:
                raise GraphError(
                    f"unknown input {name!r}; the model's inputs are {self.inputs}"
                ) from None
        return resolved

    def check_feeds(
        self, feeds: Mapping[str, Any], outputs: str | Sequence[str] | None = None
    ) -> dict[str, Array]:
        """Return feeds as arrays under their full names, or raise what `run` would about them."""
        arrays = checked_feeds(self._feeds(feeds))
        if outputs is not None or any(tensor not in arrays for tensor in self._required):
            names = self.outputs if outputs is None else output_names(outputs)
            check_fed(needed_ops([*map(self._output, names)], arrays))
        return {tensor.name: value for tensor, value in arrays.items()}

    def run(
        self, feeds: Mapping[str, Any], outputs: str | Sequence[str] | None = None
    ) -> dict[str, Array]:
        """Run on the active backend, and return arrays under the names that were asked for."""
        names = self.outputs if outputs is None else output_names(outputs)
        fetches = {name: self._output(name) for name in names}
        results: dict[str, Array] = self.session.run(fetches, checked_feeds(self._feeds(feeds)))
        return results

    async def run_async(
        self, feeds: Mapping[str, Any], outputs: str | Sequence[str] | None = None
    ) -> dict[str, Array]:
        """Await `run`, which takes place in another thread with this task's backend."""
        return await asyncio.to_thread(self.run, feeds, outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.graph.to_graph_def().SerializeToString(), self.outputs, self.aliases)

    def __repr__(self) -> str:
        return f"<Model from {self.inputs} to {self.outputs}>"


def _restore(data: bytes, outputs: list[str], aliases: dict[str, str]) -> Model:
    graph = Graph()
    graph.import_graph_def(data)
    return Model(graph, outputs, aliases)


def load(path: str | os.PathLike[str], outputs: str | Sequence[str] | None = None) -> Model:
    """Open a binary or text GraphDef, or a TensorFlow.js `model.json` or its folder.

    The outputs are by default the signature's, or else the graph's sinks. If they are given, the
    ops that they don't need are dropped, unsupported ones included.
    """
    if not isinstance(path, str | os.PathLike):
        raise ModelFileError(f"expected the path of a model, not {path!r:.80}")
    try:
        contents = read_model(Path(path))
        if outputs is not None:
            contents.outputs = [contents.aliases.get(name, name) for name in output_names(outputs)]
            contents.nodes = importing.prune(contents.nodes, contents.outputs)
            contents.initializer = []
        graph = Graph()
        graph.import_contents(contents)
        return Model(graph, contents.outputs or None, contents.aliases)
    except kr.KernelryError as error:
        error.args = (f"{path}: {error}",)
        raise
    except MemoryError:
        raise kr.OutOfMemoryError(f"{path}: there is not enough memory for the model") from None
