"""Activations and their gradients. The rarer ones are left to PyTorch's decompositions."""

from collections.abc import Callable
from typing import Any

import kernelry as kr
import kernelry_fused as fused
from kernelry.authoring import run
from kernelry_torch.aten.operands import kind, rounding_once
from kernelry_torch.aten.table import aten, mapping

_KERNELS: dict[str, Callable[..., kr.Tensor]] = {
    "relu": kr.relu,
    "silu": fused.silu,
    "leaky_relu": kr.leaky_relu,
    "sigmoid": lambda x: 1 / (1 + kr.exp(-x)) if kind(x) == "c" else kr.sigmoid(x),
    "gelu": lambda x, approximate: fused.gelu(x, approximate=approximate == "tanh"),
    "threshold_backward": lambda dy, x, threshold: kr.where(x <= threshold, 0, dy),
    "hardtanh_backward": lambda dy, x, low, high: kr.where((x <= low) | (x >= high), 0, dy),
    "hardshrink_backward": lambda dy, x, width: kr.where((x >= -width) & (x <= width), 0, dy),
    "leaky_relu_backward": lambda dy, x, slope, _: kr.where(x > 0, dy, dy * slope),
}
_KERNELS["softshrink_backward"] = _KERNELS["hardshrink_backward"]
_FORMULAS: dict[str, Callable[..., kr.Tensor]] = {
    "hardsigmoid": lambda x: kr.relu6(x + 3) / 6,
    "hardsigmoid_backward": lambda dy, x: kr.where(abs(x) < 3, dy / 6, 0),
    "hardswish": lambda x: x * kr.relu6(x + 3) / 6,
    "hardswish_backward": lambda dy, x: kr.where(
        x <= -3, 0, kr.where(x < 3, dy * (x / 3 + 0.5), dy)
    ),
    "mish": lambda x: x * kr.tanh(kr.softplus(x)),
    "elu": lambda x, alpha, scale, rate: scale * kr.where(x > 0, x, alpha * kr.expm1(x * rate)),
    "softplus": lambda x, beta, limit: kr.where(x * beta > limit, x, kr.softplus(x * beta) / beta),
}
_GRADIENTS = {
    "sigmoid_backward": "SigmoidGrad",
    "tanh_backward": "TanhGrad",
    "silu_backward": "kernelry.SiluGrad",
    "gelu_backward": "GeluGrad",
}


def _gradient(kernel: str) -> Callable[..., kr.Tensor]:
    def gradient(dy: kr.Tensor, x: kr.Tensor, **attrs: Any) -> kr.Tensor:
        if kind(x) == "c":
            raise kr.Declined(f"{kernel} is for real numbers")
        if dy.shape != x.shape:
            dy, x = kr.broadcast_arrays(dy, x)
        return run(kernel, dy, x, **{name: value == "tanh" for name, value in attrs.items()})

    return gradient


for _name, _function in _KERNELS.items():
    mapping(getattr(aten, _name).default, promote=True)(_function)
for _name, _function in _FORMULAS.items():
    mapping(getattr(aten, _name).default, promote=True)(rounding_once(_function))
for _name, _kernel in _GRADIENTS.items():
    mapping(getattr(aten, _name).default, promote=True)(_gradient(_kernel))


@mapping(aten.log_sigmoid_forward.default)
def log_sigmoid(x: kr.Tensor) -> tuple[kr.Tensor, float]:
    """The second result is scratch space, which the backward operator doesn't read."""
    return -kr.softplus(-x), 0.0


@mapping(aten.log_sigmoid_backward.default, promote=False)
@rounding_once
def log_sigmoid_backward(dy: kr.Tensor, x: kr.Tensor, _: kr.Tensor) -> kr.Tensor:
    return dy * kr.sigmoid(-x)
