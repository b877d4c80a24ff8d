"""When programs, tables and a driver's other objects are freed."""

import contextlib
import functools
import gc
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, TypeVar

import kernelry as kr

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
Parameters = ParamSpec("Parameters")


def without_collections(function: Callable[Parameters, Item]) -> Callable[Parameters, Item]:
    """Put Python's collections of cycles off until a function has returned.

    Tracing makes so many objects that it would set off several searches of the whole heap.
    """

    @functools.wraps(function)
    def paused(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Item:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            if was_enabled:
                gc.enable()

    return paused


class Leases:
    """Releases what an object owned after it has died, at a time of the backend's choosing.

    An object can die on any thread at any moment, and a finaliser written in Python would swallow
    a Ctrl-C that arrived in it. So a death only appends to a queue, which runs no Python.
    """

    def __init__(self) -> None:
        self._releases: dict[int, tuple[weakref.ref[Any], Callable[[], object]]] = {}
        self._dead: deque[weakref.ref[Any]] = deque()

    def add(self, owner: object, release: Callable[[], object]) -> None:
        """Keep `release`, which must not refer to `owner`, until that has died."""
        try:
            watcher = weakref.ref(owner, self._dead.append)
        except TypeError:  # Its death cannot be seen, so the lease lasts until the end.
            watcher = weakref.ref(self, self._dead.append)
        self._releases[id(watcher)] = watcher, release

    def collect(self) -> None:
        """Release what the dead owned."""
        while self._dead:
            if lease := self._releases.pop(id(self._dead.popleft()), None):
                lease[1]()
            del lease  # It may be all that keeps another owner alive.

    def close(self) -> None:
        """Release everything, the newest first, even on a device that was lost."""
        while self._releases:
            with contextlib.suppress(kr.BackendError):
                self._releases.popitem()[1][1]()


class LiveCache(Generic[Key, Item]):
    """Finds each item for as long as it lives, and keeps the most recently used ones alive."""

    def __init__(self, kept: int) -> None:
        self._kept = kept
        self._known: dict[Key, weakref.ref[Item]] = {}
        self._recent: OrderedDict[Key, Item] = OrderedDict()

    def get(self, key: Key) -> Item | None:
        """Return the item for a key, if it lives."""
        item = self._known[key]() if key in self._known else None
        if item is not None:
            self.put(key, item)
        return item

    def put(self, key: Key, item: Item) -> None:
        """Note an item as the most recently used."""
        self._known[key] = weakref.ref(item)
        self._recent[key] = item
        self._recent.move_to_end(key)

    @property
    def is_overfull(self) -> bool:
        """Whether enough would go for `evict` to be worth a wait for the device."""
        return len(self._recent) > self._kept * 1.25

    def evict(self) -> None:
        """Let go of all but the most recently used."""
        while len(self._recent) > self._kept:
            self._recent.popitem(last=False)
        self._known = {key: known for key, known in self._known.items() if known() is not None}

    def clear(self) -> None:
        """Forget every item."""
        self._known.clear()
        self._recent.clear()
