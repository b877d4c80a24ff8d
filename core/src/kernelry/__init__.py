"""Tensor programs on any GPU, through backends that are plugins.

>>> import kernelry as kr
>>> kr.grad(lambda x: kr.sum(x * x))(kr.asarray([1.0, 2.0])).tolist()
[2.0, 4.0]
"""

import importlib.util as _util
import typing as _typing
from functools import cache as _cache
from importlib import import_module as _import_module

__version__ = "0.2.0"

if _typing.TYPE_CHECKING:
    from kernelry.added import *
    from kernelry.api import *
    from kernelry.api import (
        __array_api_version__ as __array_api_version__,
        __array_namespace_info__ as __array_namespace_info__,
    )
    from kernelry.api_on_demand import *
    from kernelry.dtypes import bfloat16 as bfloat16
else:
    # Python binds a subpackage here as it first imports it, and `kr.array` is NumPy's function.
    _import_module("kernelry.array")
    del globals()["array"]

    def __getattr__(name: str) -> object:
        """Import the public names when the first is used, so that importing costs nothing."""
        is_word = name.isidentifier() and not name.startswith("_")
        if is_word and name not in ("array", "linalg") and _util.find_spec(f"{__name__}.{name}"):
            return _import_module(f"{__name__}.{name}")
        if name == "__all__":
            return sorted({*_own_names(), *_added_names().listed()})
        if name == "bfloat16":  # Slow to import, so it is not among the others.
            globals()[name] = _import_module("kernelry.dtypes").bfloat16
        elif is_word or name.startswith("__array_"):
            _offer("kernelry.api")
            if is_word and name not in globals() and name not in (own := _own_names()):
                return _added_names().bind(name, own)
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), *(name for name in globals() if name.startswith("__"))]

    @_cache
    def _load(module: str) -> _typing.Any:
        load = _import_module("kernelry.registry.collector").without_collections
        return load(lambda: _import_module(module))

    def _offer(module: str) -> list[str]:
        offered = vars(_load(module))
        public = [name for name in offered if not name.startswith("_")]
        standard = [name for name in offered if name.startswith("__array_")]
        for name in public + standard:
            globals().setdefault(name, offered[name])
        return public

    def _own_names() -> list[str]:
        return [*_offer("kernelry.api"), *_offer("kernelry.api_on_demand"), "bfloat16"]

    def _added_names() -> _typing.Any:
        return _import_module("kernelry.registry.added_names")
