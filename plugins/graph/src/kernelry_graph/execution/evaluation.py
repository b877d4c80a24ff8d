"""Computing one step, on the host if all that it needs is known there."""

import contextvars
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

import kernelry as kr
from kernelry_graph.attributes import STRING, Array, DType
from kernelry_graph.errors import GraphError
from kernelry_graph.mapping import Binding, Value, unchanged
from kernelry_graph.operation import blaming
from kernelry_graph.signature import Role
from kernelry_graph.tensor_list import TensorList

T = TypeVar("T")
Key: TypeAlias = Hashable

_RAN = np.array(True)


@dataclass(eq=False, slots=True)
class Step:
    """An op in a plan. Its `token` has a value once it has run, which `guards` of others name."""

    name: str
    binding: Binding
    inputs: tuple[Key, ...]
    outputs: tuple[Key, ...]
    guards: tuple[Key, ...] = ()
    token: Key = None

    @property
    def type(self) -> str:
        """The op's type."""
        return self.binding.mapping.type


class Device(Protocol):
    """Where the steps go that cannot be folded."""

    def narrow(self, dtype: DType) -> DType:
        """Return the dtype in which the device holds a graph's dtype."""

    def constant(self, value: Array) -> kr.Tensor:
        """Return a host value as a tensor on the device."""


def isolated(backend: str, action: Callable[[], T]) -> T:
    """Call a function on a backend, outside the caller's recording, tape and tidy scope."""

    def run() -> T:
        with kr.use_backend(backend):
            return action()

    return contextvars.Context().run(run)


def _numeric(value: Array) -> Array:
    if value.dtype == STRING:
        raise GraphError("it is given strings, which are unsupported")
    return value


def fold(binding: Binding, arguments: Sequence[Any]) -> tuple[Value, ...]:
    """Apply a binding to arrays, and return arrays."""

    def compute() -> tuple[Value, ...]:
        results = binding.apply([
            kr.asarray(_numeric(argument)) if role is Role.TENSOR else argument
            for role, argument in zip(binding.roles, arguments, strict=True)
        ])  # fmt: skip
        return tuple(each.numpy() if isinstance(each, kr.Tensor) else each for each in results)

    return isolated("cpu", compute)


def trace(
    binding: Binding, arguments: Sequence[Any], narrow: Callable[[DType], DType] = unchanged
) -> tuple[kr.Record, list[Any]]:
    """Apply a binding to Metas in place of tensors: its kernel calls, and its Metas or arrays."""
    traced = [index for index, role in enumerate(binding.roles) if role is Role.TENSOR]
    metas = [kr.Meta(arguments[index].shape, narrow(arguments[index].dtype)) for index in traced]
    results: list[Any] = []

    def apply(*tensors: kr.Tensor) -> None:
        given = dict(zip(traced, tensors, strict=True))
        for value in binding.apply([given.get(*each) for each in enumerate(arguments)], narrow):
            results.append(
                kr.Meta(value.shape, value.dtype) if isinstance(value, kr.Tensor) else value
            )

    return isolated("cpu", lambda: kr.trace(apply, metas)), results


def _takes_lists(binding: Binding, role: Role) -> bool:
    return binding.mapping.forwards and role is Role.TENSOR


def is_skipped(step: Step, values: Mapping[Key, Value]) -> bool:
    """Say whether a step lies on a branch that is known not to be taken."""
    if step.type == "Merge":
        return all(values.get(key, _RAN) is None for key in step.inputs)
    return any(values.get(key, _RAN) is None for key in (*step.inputs, *step.guards))


def evaluate(step: Step, values: Mapping[Key, Value], device: Device | None) -> dict[Key, Value]:
    """Return the values of a step's outputs and token. Its const inputs must be arrays."""
    if is_skipped(step, values):
        return dict.fromkeys((*step.outputs, step.token))
    binding = step.binding
    arguments: list[Any] = [values[key] for key in step.inputs]
    for index, role in enumerate(binding.roles):
        if isinstance(arguments[index], TensorList) and not _takes_lists(binding, role):
            raise GraphError(f"{step.type} op {step.name!r} cannot take a list of tensors")
        if role is Role.SHAPE:
            arguments[index] = kr.Meta(tuple(arguments[index].shape), arguments[index].dtype)
    on_host = not any(isinstance(argument, kr.Tensor) for argument in arguments)
    with blaming(step.type, step.name), np.errstate(all="ignore"):
        if binding.mapping.forwards:
            results = binding.apply(arguments, device.narrow if device else unchanged)
        elif device is None or (on_host and not binding.mapping.random):
            results = fold(binding, arguments)
        else:
            for index, role in enumerate(binding.roles):
                if role is Role.TENSOR and isinstance(arguments[index], np.ndarray):
                    arguments[index] = device.constant(_numeric(arguments[index]))
            results = binding.apply(arguments, device.narrow)
    return {step.token: _RAN, **dict(zip(step.outputs, results, strict=True))}
