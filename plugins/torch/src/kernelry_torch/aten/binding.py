"""Calling a mapping as its contract says: arguments arranged and promoted, and results fitted."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch

import kernelry as kr
from kernelry_torch.aten.table import Mapping, Operator, aten
from kernelry_torch.conversion import kernelry_dtype, meta_of

PLACEMENT = {"device", "layout", "memory_format", "pin_memory", "non_blocking", "generator"}
_SELECTORS = {"condition", "mask"}
_SCALINGS = {aten.mul.Tensor, aten.div.Tensor}
_DTYPE = "ScalarType"
_FEW = 8
UNKNOWN: Any = object()
"""Stands for the results of an operator whose shapes depend on data."""


@functools.cache
def _defaults(operator: Operator) -> tuple[tuple[str, Any], ...]:
    def default(argument: torch.Argument) -> Any:
        value = argument.default_value
        if isinstance(value, int) and _DTYPE in str(argument.real_type):  # type: ignore[attr-defined]
            return torch.ops.aten.empty([0], dtype=value, device="meta").dtype
        return value

    return tuple((each.name, default(each)) for each in operator._schema.arguments)


def arranged(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """A value for each argument of the schema, in its order."""
    return [*args, *(kwargs.get(*each) for each in _defaults(operator)[len(args) :])]


def _as_declared(argument: torch.Argument, value: Any, others: Sequence[Any]) -> Any:
    """A number that PyTorch wrapped as a tensor reaches Python bare. Few operators take it back."""
    if not isinstance(value, int | float | complex) or str(argument.type) != "Tensor":
        return value
    beside = next((each for each in others if isinstance(each, torch.Tensor)), value)
    return torch.tensor(value, dtype=torch.result_type(beside, value), device="cpu")


def spelled(operator: Operator, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The positional and keyword arguments for what `arranged` gave."""
    pairs = list(zip(operator._schema.arguments, values, strict=True))
    if not torch._C._should_allow_numbers_as_tensors(operator._schema.name.partition("::")[2]):
        pairs = [(each, _as_declared(each, value, values)) for each, value in pairs]
    keywords = {each.name: value for each, value in pairs if each.kwarg_only}
    return [value for each, value in pairs if not each.kwarg_only], keywords


class Binding:
    """A mapping, prepared for one signature. Call it with `kr.Tensor`s in the tensors' places.

    It gives what the operator does; with `writes`, a tuple of the results and the new values.

    Args:
        examples: From `arranged`, with tensors of any device. Only shapes and dtypes are read.
        result: What the operator gives for them, or `UNKNOWN`.
        transposed: The transposable arguments that will arrive with their last axes swapped.
    """

    def __init__(
        self,
        mapping: Mapping,
        operator: Operator,
        examples: Sequence[Any],
        result: Any,
        transposed: Collection[str] = (),
    ) -> None:
        arguments = operator._schema.arguments
        kept = [(at, each) for at, each in enumerate(arguments) if each.name not in PLACEMENT]
        self._function = mapping.function
        self._positional = [at for at, each in kept if not each.kwarg_only]
        self._keywords = [(each.name, at) for at, each in kept if each.kwarg_only]
        self._dtypes = [
            (at, kernelry_dtype(value))
            for at, value in enumerate(examples)
            if isinstance(value, torch.dtype)
        ]
        self._casts = _casts(operator, examples, result) if mapping.promote else []
        self._metas = None if result is UNKNOWN else _metas(result)
        self._extras: dict[str, Any] = {}
        if mapping.transposable:
            self._extras["transposed"] = tuple(name in transposed for name in mapping.transposable)
        if mapping.wants_result:
            self._extras["result"] = self._metas
        if mapping.writes and result is not UNKNOWN:
            named = dict(zip((each.name for each in arguments), examples, strict=True))
            count = len(operator._schema.returns)
            results = [self._metas] if count == 1 else self._metas or ()
            self._metas = (*results, *(_metas(named[name]) for name in mapping.writes))

    def __call__(self, values: list[Any]) -> Any:
        """Run on a list like `examples`, which is changed."""
        for at, dtype in self._dtypes:
            values[at] = dtype
        for at, dtype in self._casts:
            values[at] = _cast(values[at], dtype)
        keywords = self._extras
        if self._keywords:
            keywords = keywords.copy()
            for name, at in self._keywords:
                keywords[name] = values[at]
        made = self._function(*map(values.__getitem__, self._positional), **keywords)
        if type(made) is kr.Tensor and made.meta == self._metas:
            return made
        return _fitted(made, self._metas)


def _metas(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return tuple(map(_metas, result))
    return meta_of(result) if isinstance(result, torch.Tensor) else None


def _cast(value: Any, dtype: kr.DType) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(each, dtype) for each in value]
    return kr.astype(value, dtype, copy=False) if isinstance(value, kr.Tensor) else value


def _casts(operator: Operator, examples: Sequence[Any], result: Any) -> list[tuple[int, kr.DType]]:
    operands = {
        at: list(value) if isinstance(value, list | tuple) else [value]
        for at, (each, value) in enumerate(zip(operator._schema.arguments, examples, strict=True))
        if each.name not in _SELECTORS
        and value is not None
        and ("Tensor" in str(each.type) or (str(each.type) == "number" and each.name != "alpha"))
    }
    first = result[0] if isinstance(result, list | tuple) else result
    common = _common_dtype([each for listed in operands.values() for each in listed])
    if isinstance(first, torch.Tensor) and first.dtype != torch.bool and not common.is_complex:
        common = first.dtype
    if operator in _SCALINGS and common in (torch.float16, torch.bfloat16):
        # A 0-d factor, such as a loss scale, counts with all its digits.
        factor = examples[1]
        if isinstance(factor, torch.Tensor) and not factor.ndim and factor.dtype != common:
            common = torch.float32
    return [
        (at, kernelry_dtype(common))
        for at, listed in operands.items()
        if any(isinstance(each, torch.Tensor) and each.dtype != common for each in listed)
    ]


def _common_dtype(operands: list[Any]) -> torch.dtype:
    from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

    dtypes = {each.dtype if isinstance(each, torch.Tensor) else None for each in operands}
    if len(dtypes) == 1 and (only := dtypes.pop()) is not None:
        return only
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return elementwise_dtypes(*operands, type_promotion_kind=kind)[1] if operands else torch.bool


def _fitted(made: Any, meta: Any) -> Any:
    if made is None or meta is None:
        return made
    if not isinstance(meta, kr.Meta):
        if len(meta) > _FEW and tuple([getattr(x, "meta", None) for x in made]) == meta:
            return tuple(made)
        return tuple([_fitted(*pair) for pair in zip(made, meta, strict=True)])
    if not isinstance(made, kr.Tensor):
        return kr.full(meta.shape, made, dtype=meta.dtype)
    if made.dtype != meta.dtype:
        made = kr.astype(made, meta.dtype)
    if made.shape == meta.shape:
        return made
    if made.size == meta.size:
        return kr.reshape(made, meta.shape)
    return kr.broadcast_to(made, meta.shape)
