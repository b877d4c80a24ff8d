"""The ops of a graph and their outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import kernelry as kr
from kernelry_graph.attributes import DType, Shape
from kernelry_graph.errors import GraphError
from kernelry_graph.mapping import Binding

if TYPE_CHECKING:
    from kernelry_graph.graph import Graph


@contextlib.contextmanager
def blaming(type: str, name: str) -> Iterator[None]:
    """Put an op's name on the errors of a block.

    A mapping meets inputs of the wrong rank or size as Python's own errors, when it unpacks or
    indexes them; those are faults of the graph too.
    """
    try:
        yield
    except kr.KernelryError as error:
        error.args = (f"{type} op {name!r}: {error}",)
        raise
    except MemoryError as error:
        raise kr.OutOfMemoryError(f"{type} op {name!r}: out of memory: {error}") from None
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise GraphError(f"{type} op {name!r} has invalid inputs or attributes: {error}") from error


class Output:
    """A tensor of a graph: output number `index` of the op `op`."""

    __slots__ = ("dtype", "index", "op")

    def __init__(self, op: Operation, index: int, dtype: DType) -> None:
        self.op, self.index, self.dtype = op, index, dtype

    @property
    def name(self) -> str:
        """The name as TensorFlow writes it, such as `"logits:0"`."""
        return f"{self.op.name}:{self.index}"

    @property
    def shape(self) -> Shape | None:
        """The inferred shape, or None if not even the rank is known before a run."""
        return self.op.graph.shapes.of(self)

    def __repr__(self) -> str:
        return f"<Output {self.name!r} {self.dtype}>"


class Operation:
    """An op in a graph. `position` is its place in an order where inputs come first.

    A loop's `Merge` has one more input, which comes later: `feedback`, from a `NextIteration`.
    """

    __slots__ = (
        "binding",
        "control_inputs",
        "feedback",
        "graph",
        "inputs",
        "name",
        "outputs",
        "position",
    )

    def __init__(
        self,
        graph: Graph,
        position: int,
        name: str,
        binding: Binding,
        inputs: Sequence[Output],
        control_inputs: Sequence[Operation],
    ) -> None:
        self.graph, self.position, self.name, self.binding = graph, position, name, binding
        self.inputs, self.control_inputs = tuple(inputs), tuple(control_inputs)
        self.feedback: Output | None = None
        self.outputs = tuple(Output(self, *typed) for typed in enumerate(binding.dtypes))

    @property
    def type(self) -> str:
        """TensorFlow's name for what the op does."""
        return self.binding.mapping.type

    @property
    def attrs(self) -> Mapping[str, Any]:
        """The attributes that were given, and those that follow from the inputs."""
        return MappingProxyType(self.binding.attrs)

    @property
    def output(self) -> Output:
        """The first output."""
        if not self.outputs:
            raise GraphError(f"the {self.type} op {self.name!r} has no output")
        return self.outputs[0]

    @property
    def shape(self) -> Shape | None:
        """The shape of the first output."""
        return self.output.shape

    @property
    def predecessors(self) -> list[Operation]:
        """The ops that must run first."""
        return [*(tensor.op for tensor in self.inputs), *self.control_inputs]

    def __repr__(self) -> str:
        return f"<Operation {self.name!r} {self.type}>"
