"""The table of mappings: which function of kernelry's tensors stands for which operator."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

import kernelry as kr
from kernelry_torch.aten import families

Operator: TypeAlias = "torch._ops.OpOverload[..., Any]"
Function = TypeVar("Function", bound=Callable[..., Any])

aten: Any = torch.ops.aten


@dataclass(frozen=True)
class Mapping:
    """A function, and what `Table.register` was told of it."""

    function: Callable[..., Any]
    promote: bool
    transposable: tuple[str, ...]
    writes: tuple[str, ...]

    @functools.cached_property
    def wants_result(self) -> bool:
        """Whether the function asks for the shapes and dtypes of its results."""
        return "result" in inspect.signature(self.function).parameters


class Table:
    """The mappings of each operator, newest first."""

    def __init__(self) -> None:
        self.mappings: dict[Operator, list[Mapping]] = {}
        self.rewrites: dict[Operator, Callable[..., Any]] = {}

    def register(
        self,
        *operators: Operator,
        promote: bool | None = None,
        transposable: Sequence[str] = (),
        writes: Sequence[str] = (),
    ) -> Callable[[Function], Function]:
        """Decorate a pure function of `kr.Tensor`s that stands for these overloads.

        It takes the schema's arguments, with defaults filled in, dtypes as kernelry's, and without
        those that say where a tensor lies (`device`, `layout`, `memory_format`, `pin_memory`,
        `non_blocking`, `generator`). A Python number may stand for a tensor. With a parameter
        called `result`, it is also given the `kr.Meta` of the result, or a tuple of them.

        What it returns is cast, and reshaped or broadcast, to what PyTorch would give. It declines
        a call by raising `kr.Declined`, which leaves it to an older mapping, a decomposition or
        the host. The in-place, `out=` and `foreach` forms follow from the functional one.

        Args:
            promote: Cast the tensors, but for a `condition` or `mask`, to the dtype that PyTorch
                computes in. By default, those of operators that are tagged as pointwise.
            transposable: Arguments that may arrive with their last two axes swapped, which saves a
                copy. The keyword `transposed` then has a bool for each.
            writes: Arguments that the operator changes. Their new values, or None, follow the
                results in the tuple that the function returns. It may also change a list's tensors
                in place, and return those.
        """
        for operator in operators:
            if not isinstance(operator, torch._ops.OpOverload):
                raise kr.InvalidArgumentError(
                    f"a mapping is for one overload, such as aten.add.Tensor, not for {operator!r}"
                )
            names = {each.name for each in operator._schema.arguments}
            if unknown := {*transposable, *writes} - names:
                raise kr.InvalidArgumentError(f"{operator._schema} has no {sorted(unknown)}")

        def add(function: Function) -> Function:
            for operator in operators:
                casts = torch.Tag.pointwise in operator.tags if promote is None else promote
                entry = Mapping(function, casts, tuple(transposable), tuple(writes))
                self.mappings.setdefault(operator, []).insert(0, entry)
            return function

        return add

    def decompose(self, *operators: Operator) -> Callable[[Function], Function]:
        """Decorate a function of PyTorch's tensors that computes these with other operators.

        It goes before PyTorch's own decomposition, and may return `NotImplemented`.
        """

        def add(function: Function) -> Function:
            self.rewrites.update(dict.fromkeys(operators, function))
            return function

        return add

    @functools.cached_property
    def decompositions(self) -> dict[Operator, Callable[..., Any]]:
        """PyTorch's decompositions of ATen operators, and over them those given to `decompose`."""
        from torch._decomp import decomposition_table

        theirs = {
            operator: function
            for operator, function in decomposition_table.items()
            if isinstance(operator, torch._ops.OpOverload) and operator.namespace == "aten"
        }
        return theirs | self.rewrites


_table = Table()
mapping, decomposition = _table.register, _table.decompose


@functools.cache
def loaded_table() -> Table:
    """The built-in mappings, and over them those of plugins."""
    for module in pkgutil.iter_modules(families.__path__):
        importlib.import_module(f"{families.__name__}.{module.name}")
    kr.call_hook("kernelry_torch_ops", ops=_table)
    return _table
