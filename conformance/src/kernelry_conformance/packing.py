"""Pickles code for a worker, which cannot import all that this program can."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder
from types import ModuleType

import cloudpickle  # type: ignore[import-untyped]


def pack_each(values: Iterable[object]) -> list[bytes | None]:
    """Each value as a pickle, or None where it cannot be pickled."""
    # A conftest.py or a test module can't be imported by name, so its code has to travel.
    local = [module for module in list(sys.modules.values()) if _is_unimportable(module)]
    for module in local:
        cloudpickle.register_pickle_by_value(module)
    try:
        return [_pack(value) for value in values]
    finally:
        for module in local:
            cloudpickle.unregister_pickle_by_value(module)


def _pack(value: object) -> bytes | None:
    try:
        return bytes(cloudpickle.dumps(value))
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError):
        return None


def _is_unimportable(module: object) -> bool:
    spec = vars(module).get("__spec__") if isinstance(module, ModuleType) else None
    if spec is None or not spec.has_location or sys.modules.get(spec.name) is not module:
        return False
    # pytest loads files under names that no search need find.
    if "pytest" in type(spec.loader).__module__:
        return not spec.name.startswith(__name__.partition(".")[0])
    return "." not in spec.name and PathFinder.find_spec(spec.name) is None and not spec.parent
