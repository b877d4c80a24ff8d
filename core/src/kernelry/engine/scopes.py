"""Freeing tensors at a known time, and counting what is held."""

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeVar, overload

from kernelry import trees
from kernelry.backend import Usage
from kernelry.engine.context import Block, State, get_state
from kernelry.engine.device import open_device
from kernelry.engine.selection import active_device
from kernelry.engine.storage import DISPOSED, release_dropped, storages_on
from kernelry.engine.tensor import Tensor

Tree = TypeVar("Tree")


class Scope:
    """The tensors made inside one `tidy`, held weakly so that they can still go sooner."""

    def __init__(self) -> None:
        self.parent = get_state().scope
        # Not a WeakValueDictionary, whose callbacks would swallow Ctrl-C. Ids are soon reused.
        self._made: dict[int, weakref.ref[Tensor]] = {}

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Dispose of these when the scope ends."""
        for tensor in tensors:
            self._made[id(tensor)] = weakref.ref(tensor)

    def spare(self, thing: object) -> bool:
        """Don't dispose of something; say whether the scope would have."""
        reference = self._made.pop(id(thing), None)
        return reference is not None and reference() is not None

    def tensors(self) -> list[Tensor]:
        """Those that are alive."""
        return [x for reference in list(self._made.values()) if (x := reference()) is not None]


class _Tidying(Block["_Tidying"]):
    """What `tidy()` gives: a `with` block, or a decorator."""

    def __init__(self) -> None:
        super().__init__()
        self.scopes: list[Scope] = []

    def start(self, state: State) -> tuple[State, Self]:
        self.scopes.append(Scope())
        return state.but(scope=self.scopes[-1]), self

    def finish(self) -> None:
        for tensor in self.scopes.pop().tensors():
            tensor._bind(DISPOSED, None)
        release_dropped()

    def __call__(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        return functools.wraps(function)(lambda *args, **kwargs: tidy(function, *args, **kwargs))


@overload
def tidy() -> _Tidying: ...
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
        return _Tidying()
    with _Tidying() as block:
        [scope] = block.scopes
        result = function(*args, **kwargs)
        returned = list(filter(scope.spare, trees.flatten(result)[0]))
        if scope.parent is not None:
            scope.parent.adopt(returned)
        return result


def keep(tree: Tree) -> Tree:
    """Exempt a tensor, or nested containers of them, from every enclosing `tidy`."""
    leaves, scope = trees.flatten(tree)[0], get_state().scope
    while scope is not None:
        for leaf in leaves:
            scope.spare(leaf)
        scope = scope.parent
    return tree


def dispose(tree: Any) -> None:
    """Dispose of a tensor, or of each one in nested containers."""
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
        peak_unpooled_bytes: The same, without what was kept for reuse at the time.
    """

    backend: str
    num_tensors: int
    num_buffers: int
    num_bytes: int
    pooled_bytes: int
    peak_bytes: int
    peak_unpooled_bytes: int = 0


def memory(backend: str | None = None) -> MemoryInfo:
    """Count the tensors and bytes on a backend, by default the active one."""
    device = active_device() if backend is None else open_device(backend)
    release_dropped()
    held = [storage for storage in storages_on(device) if storage.constant is None]
    usage = device.backend.usage() or Usage(0, 0, 0, 0)
    in_use = device.backend.peak_in_use()
    return MemoryInfo(
        device.label,
        num_tensors=sum(storage.holders for storage in held),
        num_buffers=len(held),
        num_bytes=device.num_bytes,
        pooled_bytes=usage.pooled_bytes,
        peak_bytes=max(device.peak_bytes, usage.peak_bytes),
        peak_unpooled_bytes=max(device.peak_bytes, usage.peak_bytes if in_use is None else in_use),
    )


def reset_peak_memory() -> None:
    """Count the active backend's `peak_bytes` from now. This empties its pool."""
    synchronize()
    device = active_device()
    device.backend.reset_peak()
    device.peak_bytes = device.num_bytes


def synchronize() -> None:
    """Wait until the active backend has finished all that was launched."""
    release_dropped()
    active_device().backend.synchronize()
