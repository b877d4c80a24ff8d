"""What the gradients of convolutions and of poolings share."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import kernelry as kr

Gradients: TypeAlias = Mapping[str, Callable[[Any], kr.Tensor] | None]

_WINDOW = ("filter_size", "strides", "pad", "data_format", "dilations", "dim_rounding_mode")


def window_attrs(call: kr.KernelCall) -> dict[str, Any]:
    """The attributes that a kernel shares with its forward and backward relatives."""
    return {name: call.attrs[name] for name in _WINDOW if name in call.attrs}


def picked(x: kr.Tensor, flat_indices: kr.Tensor) -> kr.Tensor:
    """The elements of ``x`` at ``flat_indices``, and 0 for the -1 of a window without any."""
    found = flat_indices >= 0
    inputs = [kr.reshape(x, (-1,)), kr.where(found, flat_indices, 0)]
    return kr.where(found, kr.run_kernel("GatherV2", inputs), 0.0)
