"""`torch.kernelry`, after `torch.cuda`. The one device is kernelry's active backend."""

import contextlib
import os
from typing import Any

import torch

import kernelry as kr
from kernelry_torch.conversion import download, upload

__all__ = [
    "current_device", "device", "device_count", "empty_cache", "get_amp_supported_dtype",
    "get_device_name", "get_rng_state", "is_available", "is_initialized", "manual_seed",
    "manual_seed_all", "max_memory_allocated", "max_memory_reserved", "memory_allocated",
    "memory_reserved", "reset_peak_memory_stats", "set_device", "set_rng_state", "synchronize",
]  # fmt: skip

_importer = os.getpid()
_initialized = True  # Without this, checkpointing does not save the state of the generator.


def is_available() -> bool:
    """True: a machine without a GPU has the `cpu` backend."""
    return True


def is_initialized() -> bool:
    """True: a backend starts when it is first used."""
    return True


def device_count() -> int:
    """1. `kr.set_backend` chooses among GPUs."""
    return 1


def current_device() -> int:
    """0."""
    return 0


def set_device(device: Any) -> None:
    """Check that this names the one device."""
    index = device if isinstance(device, int | None) else torch.device(device).index
    if index is not None and index > 0:
        raise kr.InvalidArgumentError(
            f"there is no kernelry:{index}; choose a GPU with kr.set_backend(name, device={index})"
        )


def device(device: Any) -> contextlib.AbstractContextManager[None]:
    """A `with` block on the one device."""
    set_device(device)
    return contextlib.nullcontext()


def get_device_name(device: Any = None) -> str:
    """The active backend's name."""
    return kr.get_backend()


def synchronize(device: Any = None) -> None:
    """Wait until the backend has finished all that was launched."""
    kr.synchronize()


def memory_allocated(device: Any = None) -> int:
    """The bytes of the live tensors. Copies that nothing has written to count once."""
    return kr.memory().num_bytes


def memory_reserved(device: Any = None) -> int:
    """The bytes of the live tensors, and of the freed buffers that are kept for reuse."""
    held = kr.memory()
    return held.num_bytes + held.pooled_bytes


def max_memory_allocated(device: Any = None) -> int:
    """The most bytes that were in use at once, temporaries of kernels included."""
    return kr.memory().peak_unpooled_bytes


def max_memory_reserved(device: Any = None) -> int:
    """The most bytes that were held at once, with the freed buffers that were kept for reuse."""
    return kr.memory().peak_bytes


def reset_peak_memory_stats(device: Any = None) -> None:
    """Count `max_memory_allocated` from now."""
    kr.reset_peak_memory()


def empty_cache() -> None:
    """Give the buffers that are kept for reuse back to the driver."""
    kr.synchronize()
    if backend := kr.find_backend(kr.get_backend()):
        backend.trim()


def manual_seed(seed: int) -> None:
    """Seed kernelry's default generator, from which the device draws. This starts no GPU."""
    with kr.use_backend("cpu"):
        kr.random.seed(int(seed))


manual_seed_all = manual_seed


def get_rng_state(device: Any = None) -> torch.Tensor:
    """The state of the generator, as bytes on the host."""
    return download(kr.random.default_generator().state).view(torch.uint8)


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    """Go on from a state that `get_rng_state` gave."""
    kr.random.default_generator().state.assign(upload(new_state.cpu().view(torch.int32)))


def get_amp_supported_dtype() -> list[torch.dtype]:
    """The dtypes that `torch.autocast` may choose."""
    return [torch.float16, torch.bfloat16]


def _is_in_bad_fork() -> bool:
    return os.getpid() != _importer
