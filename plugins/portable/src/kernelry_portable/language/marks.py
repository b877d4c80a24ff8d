"""Host numbers that remember that they vary from call to call.

A marked number is a plain `int` or `float` to the author. When it meets a traced value it becomes
a run-time argument instead of a literal, so that other shapes give the same source.
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")

_origins = itertools.count()


class MarkedInt(int):
    #: Equal for numbers that were worked out in the same way, which then share an argument.
    origin: int


class MarkedFloat(float):
    origin: int


MARKED = (MarkedInt, MarkedFloat)


def _mark(number: Any, origin: int) -> Any:
    if type(number) is tuple:
        return tuple(_mark(part, hash((origin, k))) for k, part in enumerate(number))
    if type(number) not in (int, float):
        return number
    marked = MarkedInt(number) if type(number) is int else MarkedFloat(number)
    marked.origin = origin
    return marked


def _plain(number: Any) -> Any:
    if isinstance(number, MarkedInt):
        return int(number)
    return float(number) if isinstance(number, MarkedFloat) else number


def _marking(name: str) -> Callable[..., Any]:
    def method(self: MarkedInt | MarkedFloat, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        plain = _plain(self)
        if isinstance(plain, int) and others and isinstance(others[0], float):
            plain = float(plain)
        if not hasattr(plain, name):
            return NotImplemented
        origins = [(other.origin,) if isinstance(other, MARKED) else other for other in others]
        result = getattr(plain, name)(*map(_plain, others))
        return _mark(result, hash((name, self.origin, *origins)))

    return method


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "lshift", "rshift")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), "neg", "abs"):
    for _kind in MARKED:
        setattr(_kind, f"__{_name}__", _marking(f"__{_name}__"))


def _map_numbers(item: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(item, int | float):
        return change(item)
    if isinstance(item, tuple | list):
        parts = [_map_numbers(part, change) for part in item]
        return getattr(item, "_make", type(item))(parts)
    if isinstance(item, dict):
        return {key: _map_numbers(part, change) for key, part in item.items()}
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        twin = copy.copy(item)
        for field in dataclasses.fields(item):
            object.__setattr__(twin, field.name, _map_numbers(getattr(item, field.name), change))
        return twin
    return item


def dynamic(item: T) -> T:
    """Mark the numbers in `item`, through containers and dataclasses, as run-time arguments.

    >>> dynamic((2, 3))
    (2, 3)
    """
    return cast(T, _map_numbers(item, lambda number: _mark(number, next(_origins))))


def static(item: T) -> T:
    """Undo `dynamic`: the numbers in `item` are compiled into the program."""
    return cast(T, _map_numbers(item, _plain))
