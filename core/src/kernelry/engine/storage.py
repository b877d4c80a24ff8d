"""Who holds each buffer, and its release once nobody does."""

import gc
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary, ref

import numpy as np

from kernelry.errors import BackendError, DisposedError, OutOfMemoryError, RecordingError
from kernelry.meta import Meta

if TYPE_CHECKING:
    from kernelry.engine.device import Device

Result = TypeVar("Result")

live: "dict[ref[Any], tuple[Device, Callable[[Any], object], Any, int]]" = {}
"""For each owner: its device, how to release what it owns, what it owns, and the bytes."""

dropped: deque[ref[Any]] = deque()
"""Owners that died. A finaliser can run on any thread at any moment, so it only appends here."""

_on_drop = dropped.append
_losses: "WeakKeyDictionary[Storage, str]" = WeakKeyDictionary()


class Storage:
    """A buffer that tensors share; released when this object dies.

    Without a device, `buffer` is an array on the host, or a stand-in while a function is recorded.
    `holders` counts the tensors. `constant` is the value of one of the engine's cached scalars.
    """

    __slots__ = ("__weakref__", "buffer", "constant", "device", "holders", "meta")

    def __init__(self, device: "Device | None", buffer: Any, meta: Meta, nbytes: int = 0) -> None:
        self.device = device
        self.buffer = buffer
        self.meta = meta
        self.holders = 0
        self.constant: np.ndarray[Any, Any] | None = None
        if device is not None:
            live[ref(self, _on_drop)] = (device, device.release, buffer, nbytes)
            device.num_bytes += nbytes
            if device.num_bytes > device.peak_bytes:
                device.peak_bytes = device.num_bytes

    def read(self, meta: Meta) -> np.ndarray[Any, Any]:
        """The elements as a new array."""
        if self.device is not None:
            return self.device.backend.download(self.buffer, meta).reshape(meta.shape)
        if isinstance(self.buffer, np.ndarray):
            return self.buffer.reshape(meta.shape).copy()
        if self in _losses:
            raise BackendError(f"this {meta} tensor was lost when {_losses[self]}")
        if self.buffer is None:
            raise DisposedError(
                f"this {meta} tensor was disposed, by dispose(), by donation or at the end of "
                "kr.tidy; kr.keep() holds a tensor past its scope"
            )
        raise RecordingError(
            f"this {meta} tensor stands for a value inside a recorded function, and has none "
            "outside it; return it from the function, or assign it to a kr.Variable"
        )


DISPOSED = Storage(None, None, Meta((), np.dtype("float32")))


def release_with(owner: object, device: "Device", close: Callable[[], object]) -> None:
    """Call `close` once `owner` has died, or when the device closes."""
    live[ref(owner, _on_drop)] = (device, lambda function: function(), close, 0)


def release_dropped() -> None:
    """Give the buffers that nothing holds back to their backends."""
    while dropped:
        try:
            device, release, owned, nbytes = live.pop(dropped.popleft())
        except LookupError:  # Another thread took it, or its device has closed.
            continue
        device.num_bytes -= nbytes
        release(owned)


def upload(device: "Device", array: np.ndarray[Any, Any], meta: Meta) -> Storage:
    """Copy a C-contiguous array to a device."""
    buffer = with_room(device, meta, meta.nbytes, device.backend.upload, array)
    return Storage(device, buffer, meta, array.nbytes)


def upload_constant(device: "Device", array: np.ndarray[Any, Any], meta: Meta) -> Storage:
    """Copy one of the engine's own scalars to a device, where `kr.memory` leaves it out."""
    buffer = with_room(device, meta, meta.nbytes, device.backend.upload, array)
    storage = Storage(device, buffer, meta)
    storage.constant = array
    return storage


def with_room(
    device: "Device", what: object, nbytes: int, action: Callable[..., Result], *arguments: Any
) -> Result:
    """Call `action`, which allocates `nbytes` for `what`, making room if the device is full."""
    release_dropped()
    try:
        return action(*arguments)
    except MemoryError:
        pass  # Retried outside the handler, whose traceback holds the first try's temporaries.
    return retry_with_room(device, what, nbytes, action, *arguments)


def retry_with_room(
    device: "Device", what: object, nbytes: int, action: Callable[..., Result], *arguments: Any
) -> Result:
    """After an allocation failed: free all that can be freed, and try once more."""
    gc.collect()
    release_dropped()
    device.backend.trim()
    try:
        return action(*arguments)
    except MemoryError as error:
        raise OutOfMemoryError(
            f"{device.label} has no room for {what}, which needs {nbytes:,} bytes; live tensors "
            f"hold {device.num_bytes:,} bytes there ({error}). Free tensors or use smaller ones"
        ) from error


def storages_on(device: "Device") -> list[Storage]:
    """The storages that are alive on a device."""
    owners = (handle() for handle, entry in live.copy().items() if entry[0] is device)
    return [owner for owner in owners if isinstance(owner, Storage)]


def evacuate(device: "Device", *, rescue: bool) -> None:
    """Release everything on a device, after copying live tensors to the host if `rescue`.

    A lost device can still be closed: what cannot be read raises when it is next used.
    """
    for storage in storages_on(device):
        value = None
        try:
            if rescue:
                value = storage.read(storage.meta)
            else:
                _losses[storage] = f"{device.label} was closed at the end of the process"
        except Exception as error:
            _losses[storage] = f"{device.label} was closed, since it could not be read: {error}"
        storage.buffer, storage.device = value, None
    dropped.extend(handle for handle, entry in live.copy().items() if entry[0] is device)
    release_dropped()
