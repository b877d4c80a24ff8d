"""Layers as one operator where no gradient is wanted.

PyTorch builds these from views and from operators that also give what a gradient needs, each of
which costs the host more than a launch does.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from kernelry_torch.aten.table import Operator, aten
from kernelry_torch.device.dispatch import Kernel
from kernelry_torch.device.shortcuts import with_shortcuts

_internals: Any = torch._C
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Whether forward derivatives or a transform of `torch.func` are under way."""
    return bool(forward_ad._current_level >= 0 or _internals._are_functorch_transforms_active())


def is_inference(*tensors: torch.Tensor | None) -> bool:
    """Whether no kind of differentiation follows a call with these."""
    if is_transformed():
        return False
    return not (torch.is_grad_enabled() and _internals._any_requires_grad(*tensors))


def is_unwatched(*arguments: Any) -> bool:
    """Whether neither differentiation nor a dispatch mode needs the parts of a call with these."""
    return not (
        forward_ad._current_level >= 0
        or _internals._are_functorch_transforms_active()
        or _internals._len_torch_dispatch_stack()
        or (torch.is_grad_enabled() and _internals._any_requires_grad(*arguments))
    )


def _is_usual(x: torch.Tensor, *others: torch.Tensor | None) -> bool:
    dtype = x.dtype
    for each in (x, *others):
        if each is not None and (type(each) not in _PLAIN or each.dtype != dtype):
            return False
    return bool(dtype.is_floating_point and dtype.itemsize > 1 and x.numel() > 0)


def _suits_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
    fits = weight.ndim == 2 <= x.ndim and (bias is None or bias.ndim == 1)
    return fits and _is_usual(x, weight, bias)


def _suits_layer_norm(x: torch.Tensor, shape: list[int], *rest: Any) -> bool:
    return len(shape) == 1 and _is_usual(x, *rest[:2])


def _whole_if(suits: Callable[..., bool] | None, operator: Operator) -> Callable[..., Any]:
    """Without a mapping that `suits` the call, PyTorch's parts are recorded together."""
    mapped = Kernel(operator)
    parts = functools.partial(operator._op_dk, _internals.DispatchKey.CompositeImplicitAutograd)
    whole = with_shortcuts(lambda *args: (mapped if suits and suits(*args) else parts)(*args))
    return lambda *args: whole(*args) if is_unwatched(*args) else parts(*args)


def kernels() -> dict[Operator, Callable[..., Any]]:
    """What stands in the place of PyTorch's own composites, above autograd."""
    tests: dict[Operator, Callable[..., bool] | None] = {
        aten.linear.default: _suits_linear,
        aten.layer_norm.default: _suits_layer_norm,
        aten.matmul.default: None,
    }
    return {operator: _whole_if(suits, operator) for operator, suits in tests.items()}
