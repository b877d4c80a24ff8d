"""The methods of `torch.UntypedStorage` that need an allocator or an address, for the device.

`copy.deepcopy`, `pickle` and `torch.load` go through them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kernelry_torch.device import memory
from kernelry_torch.device.storage_operators import NAME


def _clone(storage: memory.Storage) -> memory.Storage:
    copy = memory.new_storage(storage.nbytes())
    copy.held = storage.held[0], storage.held[1]  # Another tuple, so the value counts as shared.
    return copy


def _resize(storage: memory.Storage, size: int) -> memory.Storage:
    if not memory.CAN_RESIZE:
        raise RuntimeError(f'resizing a storage on "{NAME}" needs PyTorch 2.13')
    return memory.resized(storage, size)


def _write_file(storage: memory.Storage, *args: Any) -> None:
    storage.cpu()._write_file(*args)


def _set_from_file(storage: memory.Storage, *args: Any) -> memory.Storage:
    read: Any = torch.UntypedStorage(storage.nbytes())  # type: ignore[no-untyped-call]
    storage.held = _restored(read._set_from_file(*args), NAME).held
    return storage


def _restored(storage: Any, location: str) -> Any:
    if location.partition(":")[0] != NAME:
        return None
    restored = memory.new_storage(storage.nbytes())
    restored.held = None, torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return restored


def _extend(name: str, ours: Callable[..., Any]) -> None:
    theirs = getattr(torch.UntypedStorage, name)

    @functools.wraps(theirs)
    def method(storage: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if hasattr(storage, "held") else theirs)(storage, *args, **kwargs)

    setattr(torch.UntypedStorage, name, method)


def register() -> None:
    """Extend the methods, which stay as they are for other devices."""
    _extend("clone", _clone)
    _extend("resize_", _resize)
    _extend("_write_file", _write_file)
    _extend("_set_from_file", _set_from_file)
    torch.serialization.register_package(19, lambda storage: None, _restored)
