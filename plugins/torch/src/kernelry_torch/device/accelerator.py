"""What PyTorch lets only its own GPUs do: `torch.accelerator`'s calls, and `x.data = y`."""

from typing import Any

import torch

from kernelry_torch.aten.table import aten
from kernelry_torch.device import module

_internals: Any = torch._C
COMPATIBLE = aten._has_compatible_shallow_copy_type.default


def can_take_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """Were this false for a host tensor, `Module.to` would make new parameters and untie them."""
    keys = map(_internals._dispatch_keys, (tensor, data))
    dense, python = _internals.DispatchKey.Dense, _internals.DispatchKey.Python
    if all(each.has(dense) and not each.has(python) for each in keys):
        return not (tensor.is_meta or data.is_meta)
    composite = _internals.DispatchKey.CompositeImplicitAutograd
    return bool(COMPATIBLE._op_dk(composite, tensor, data))


def _statistics(index: int) -> dict[str, Any]:
    peak, reserved = module.max_memory_allocated(), module.max_memory_reserved()
    return {
        "allocated_bytes": {"all": {"current": module.memory_allocated(), "peak": peak}},
        "reserved_bytes": {"all": {"current": module.memory_reserved(), "peak": reserved}},
    }


def register() -> None:
    """Answer for the allocator and the stream in C++, without which these calls raise."""
    _internals._accelerator_isAllocatorInitialized = lambda: True
    _internals._accelerator_emptyCache = module.empty_cache
    _internals._accelerator_getDeviceStats = _statistics
    _internals._accelerator_resetPeakStats = module.reset_peak_memory_stats
    _internals._accelerator_synchronizeDevice = module.synchronize
    for name in "emptyHostCache", "resetAccumulatedStats":
        setattr(_internals, f"_accelerator_{name}", lambda *index: None)
