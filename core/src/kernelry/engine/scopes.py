"""Freeing tensors at a known time, and counting what is held."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar, overload

from kernelry import trees
from kernelry.backend import Usage
from kernelry.engine.context import changed, get_state
from kernelry.engine.device import open_device
from kernelry.engine.selection import active_device
from kernelry.engine.storage import DISPOSED, release_dropped, storages_on
from kernelry.engine.tensor import Tensor

Tree = TypeVar("Tree")


class Scope:
    """The tensors made inside one `tidy`, held weakly so that they can still go sooner."""

    def __init__(self) -> None:
        self.parent = get_state().scope
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Dispose of these when the scope ends."""
        for tensor in tensors:
            self.tensors[id(tensor)] = tensor


@contextlib.contextmanager
def _scope() -> Iterator[Scope]:
    scope = Scope()
    try:
        with changed(scope=scope):
            yield scope
    finally:
        for tensor in list(scope.tensors.values()):
            tensor._bind(DISPOSED, None)
        release_dropped()


class _Block(contextlib.ExitStack):
    """What `tidy()` gives: a `with` block, or a decorator."""

    def __enter__(self) -> Self:
        self.enter_context(_scope())
        return self

    def __call__(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        return functools.wraps(function)(lambda *args, **kwargs: tidy(function, *args, **kwargs))


@overload
def tidy() -> _Block: ...
@overload
def tidy(function: Callable[..., Tree], /, *args: Any, **kwargs: Any) -> Tree: ...
def tidy(function: Callable[..., Any] | None = None, /, *args: Any, **kwargs: Any) -> Any:
    """Dispose of the tensors made in a `with` block, or in a call of `function`.

    Variables and what is passed to `keep` survive. What the function returns is handed to the
    scope outside. `@tidy()` tidies each call of the function below it.

    >>> import kernelry as kr
    >>> with tidy():
    ...     doubled = kr.asarray([1.0]) * 2
    ...     kept = keep(doubled + 1)
    >>> doubled.disposed, kept.tolist()
    (True, [3.0])
    """
    if function is None:
        return _Block()
    with _scope() as scope:
        result = function(*args, **kwargs)
        returned = [scope.tensors.pop(id(leaf), None) for leaf in trees.flatten(result)[0]]
        if scope.parent is not None:
            scope.parent.adopt(tensor for tensor in returned if tensor is not None)
        return result


def keep(tree: Tree) -> Tree:
    """Exempt a tensor, or nested lists and dicts of them, from every enclosing `tidy`."""
    leaves, scope = trees.flatten(tree)[0], get_state().scope
    while scope is not None:
        for leaf in leaves:
            scope.tensors.pop(id(leaf), None)
        scope = scope.parent
    return tree


def dispose(tree: Any) -> None:
    """Dispose of a tensor, or of each one in nested lists and dicts."""
    for leaf in trees.flatten(tree)[0]:
        if isinstance(leaf, Tensor):
            leaf.dispose()


@dataclass(frozen=True)
class MemoryInfo:
    """What one backend holds.

    Attributes:
        num_bytes: The bytes of the live tensors' elements; tensors that share a buffer count once.
        pooled_bytes: Freed memory that the backend keeps for reuse.
        peak_bytes: The most that was ever in use, temporaries of kernels included.
    """

    backend: str
    num_tensors: int
    num_buffers: int
    num_bytes: int
    pooled_bytes: int
    peak_bytes: int


def memory(backend: str | None = None) -> MemoryInfo:
    """Count the tensors and bytes on a backend, by default the active one."""
    device = active_device() if backend is None else open_device(backend)
    release_dropped()
    held = [storage for storage in storages_on(device) if storage.constant is None]
    usage = device.backend.usage() or Usage(0, 0, 0, 0)
    return MemoryInfo(
        device.label,
        num_tensors=sum(storage.holders for storage in held),
        num_buffers=len(held),
        num_bytes=device.num_bytes,
        pooled_bytes=usage.pooled_bytes,
        peak_bytes=max(device.peak_bytes, usage.peak_bytes),
    )


def synchronize() -> None:
    """Wait until the active backend has finished all that was launched."""
    release_dropped()
    active_device().backend.synchronize()
