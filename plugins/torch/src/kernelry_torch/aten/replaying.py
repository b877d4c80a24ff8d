"""A mapping of many kernels as one fused replay, which makes fewer launches and passes."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, cast

import numpy as np

import kernelry as kr
from kernelry_torch.aten.operands import Function

_MOST_SIGNATURES = 256


def _taken_apart(values: Iterable[Any], tensors: list[kr.Tensor]) -> tuple[Hashable, ...]:
    """A signature from which `_put_together` makes the values again. Collects the tensors."""
    signature: list[Any] = []
    for value in values:
        if isinstance(value, kr.Tensor):
            tensors.append(value)
            signature.append(value.meta)
        elif isinstance(value, np.generic):
            is_wide = any(x.dtype == kr.float64 for x in tensors)
            tensors.append(kr.asarray(value.item(), dtype=kr.float64 if is_wide else kr.float32))
            signature.append(tensors[-1].meta)
        elif type(value) in (list, tuple):
            signature.append((type(value), _taken_apart(value, tensors)))
        else:
            signature.append((type(value), value, value == 0 and repr(value)))
    return tuple(signature)


def _put_together(signature: tuple[Any, ...], tensors: Iterator[kr.Tensor]) -> Iterator[Any]:
    for each in signature:
        if isinstance(each, kr.Meta):
            yield next(tensors)
        else:
            yield each[0](_put_together(each[1], tensors)) if len(each) == 2 else each[1]


def replayed(function: Function) -> Function:
    """Fuse a function for many signatures. Pass it a float that changes often as NumPy's scalar."""

    @functools.lru_cache(_MOST_SIGNATURES)
    def prepared(signature: tuple[Any, ...], *names: str) -> Callable[..., Any]:
        def of_tensors(*tensors: kr.Tensor) -> Any:
            values = list(_put_together(signature, iter(tensors)))
            count = len(values) - len(names)
            return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

        return kr.prepare(of_tensors, fuse=True, otherwise=kr.jit(of_tensors))

    @functools.wraps(function)
    def replay(*args: Any, **kwargs: Any) -> Any:
        tensors: list[kr.Tensor] = []
        return prepared(_taken_apart((*args, *kwargs.values()), tensors), *kwargs)(*tensors)

    return cast(Function, replay)
