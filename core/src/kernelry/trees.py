"""Nested lists, tuples and dicts, taken apart into leaves and put together again."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

_NUMPY_VALUES = (np.ndarray, np.generic)


def flatten(tree: Any) -> tuple[list[Any], Hashable]:
    """The leaves of a tree in order, and its structure."""
    leaves: list[Any] = []
    return leaves, _structure(tree, leaves)


def leaves_like(structure: Any, tree: Any) -> list[Any]:
    """The parts of `tree` where `structure` has leaves; all its leaves where the two differ."""
    if structure is None:
        return [tree]
    kind, keys, children = structure
    if kind is dict and isinstance(tree, dict) and tree.keys() == set(keys):
        tree = [tree[key] for key in keys]
    if isinstance(tree, list | tuple) and len(tree) == len(children):
        return [leaf for pair in zip(children, tree, strict=True) for leaf in leaves_like(*pair)]
    return flatten(tree)[0]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same structure, with `function(leaf)` for each leaf."""
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def unflatten(structure: Hashable, leaves: Iterable[Any]) -> Any:
    """The tree that `flatten` took apart, with these leaves."""
    return _build(structure, iter(leaves))


def cache_key(value: Any) -> Hashable:
    """A key that tells apart values that Python calls equal: 1, True and 1.0; 0.0 and -0.0."""
    kind: Any = type(value)
    if kind is int or kind is str or value is None:
        return value  # type: ignore[no-any-return]
    if kind is float:
        return (float, value.hex())
    if kind is bool:
        return (bool, value)
    if kind is tuple or kind is list:
        for each in value:
            if type(each) is not int:
                return (tuple, *map(cache_key, value))
        return (tuple, *value)
    if kind is dict:
        return (dict, *value, *map(cache_key, value.values()))
    if isinstance(value, _NUMPY_VALUES):
        return (kind, cache_key(value.tolist()))
    return (kind, repr(value) if kind is complex else value)


def _structure(tree: Any, leaves: list[Any]) -> Hashable:
    if isinstance(tree, dict):
        return (dict, tuple(tree), tuple([_structure(each, leaves) for each in tree.values()]))
    if isinstance(tree, list | tuple):
        return (type(tree), (), tuple([_structure(each, leaves) for each in tree]))
    leaves.append(tree)
    return None


def _build(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [_build(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)
