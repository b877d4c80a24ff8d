"""The hundreds of tensors that optimisers pass at once, with no call of Python for each.

What is made for a tensor dies before the next, or the collector would run many times a step.
"""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import kernelry as kr
from kernelry_torch.device import memory

# A change in place makes new values before it drops the old, so it goes in about so many parts.
_PARTS = 4
_LEAST_BYTES_A_PART = 32 << 20
_MOST_LAYOUTS = 1 << 14

_Base: Any = torch._C.TensorBase
_held, _dtype, _is_cpu, _nbytes = map(operator.attrgetter, ("held", "dtype", "is_cpu", "nbytes"))
_numbers = collections.defaultdict[Any, int](itertools.count().__next__)


def described(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """For each tensor, a number that stands for its layout and for whether it is on the host."""
    if len(_numbers) > _MOST_LAYOUTS:
        _numbers.clear()
    facts = _Base.size, _Base.stride, _dtype, _Base.is_conj, _Base.is_neg, _is_cpu
    return tuple(map(_numbers.__getitem__, zip(*(map(f, tensors) for f in facts), strict=True)))


def _storages(tensors: Sequence[torch.Tensor]) -> Iterator[memory.Storage]:
    return map(_Base.untyped_storage, tensors)


def read_all(layouts: list[memory.Layout], tensors: Sequence[torch.Tensor]) -> list[kr.Tensor]:
    """The values of tensors on the device that have these layouts."""
    found = zip(tensors, layouts, map(_held, _storages(tensors)), strict=True)
    return [
        value if held == layout else _relabelled(x, layout) for x, layout, (held, value) in found
    ]


def _relabelled(tensor: torch.Tensor, layout: memory.Layout) -> kr.Tensor:
    """A gradient is often a view, and is read several times."""
    value = memory.read_as(tensor, layout)
    if memory.is_whole(tensor) and not any(layout[3:]):
        tensor.untyped_storage().held = layout, value  # type: ignore[attr-defined]
    return value


def write_all(
    layouts: list[memory.Layout], tensors: Sequence[torch.Tensor], values: Sequence[kr.Tensor]
) -> None:
    """Give them new values."""
    for x, storage, layout, value in zip(tensors, _storages(tensors), layouts, values, strict=True):
        if storage.held[0] == layout:
            storage.held = layout, value
        else:
            memory.write(x, value)


@functools.lru_cache(64)
def _parts(sizes: tuple[int, ...]) -> list[list[int]]:
    """Places in a list. Tensors of one size stay together, since those share their launches."""
    room, parts, used = max(sum(sizes) // _PARTS, _LEAST_BYTES_A_PART), [list[int]()], 0
    for place in sorted(range(len(sizes)), key=sizes.__getitem__):
        if used >= room:
            parts.append([])
            used = 0
        parts[-1].append(place)
        used += sizes[place]
    return parts


def in_parts(kernel: Callable[..., None]) -> Callable[..., None]:
    """A `foreach` operator that changes its first list, for a part of the lists at a time."""

    def run(first: list[torch.Tensor], *others: Any, **options: Any) -> None:
        given, parts = (first, *others), _parts(tuple(map(_nbytes, first)))
        if len(parts) == 1 or not all(_has_parts(each, len(first)) for each in others):
            return kernel(*given, **options)
        for part in parts:
            kernel(
                *([*map(x.__getitem__, part)] if type(x) is list else x for x in given), **options
            )
        return None

    return run


def _has_parts(argument: Any, count: int) -> bool:
    if isinstance(argument, torch.Tensor):
        return not argument.ndim
    return type(argument) is not list or len(argument) == count
