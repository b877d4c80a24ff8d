"""Softmax and the normalisations of convolutional networks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kernelry.engine.dispatch import dispatch

if TYPE_CHECKING:
    from kernelry.engine.tensor import Tensor

__all__ = ["batch_norm", "local_response_norm", "log_softmax", "softmax"]


def softmax(x: Tensor, /, axis: int = -1) -> Tensor:
    """Return ``exp(x)`` scaled to sum to 1 along ``axis``, without overflow.

    >>> import kernelry as kr
    >>> kr.softmax(kr.asarray([1000.0, 1000.0])).numpy().tolist()
    [0.5, 0.5]
    """
    return dispatch("Softmax", (x,), {"dim": axis})


def log_softmax(x: Tensor, /, axis: int = -1) -> Tensor:
    """Return the logarithm of `softmax`, finite even where that underflows.

    >>> import kernelry as kr
    >>> kr.log_softmax(kr.asarray([0.0, -1000.0])).numpy().tolist()
    [0.0, -1000.0]
    """
    return dispatch("LogSoftmax", (x,), {"axis": axis})


def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    epsilon: float = 0.001,
) -> Tensor:
    """Return ``(x - mean) / sqrt(variance + epsilon) * scale + offset``, all broadcast to ``x``.

    For training, pass the batch's own statistics: gradients flow through them too.
    """
    inputs = (x, scale, offset, mean, variance)
    return dispatch("FusedBatchNorm", inputs, {"variance_epsilon": epsilon})


def local_response_norm(
    x: Tensor, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Tensor:
    """Return ``x / (bias + alpha * s) ** beta``.

    ``s`` is the sum of the squares within ``depth_radius`` places along the last axis.
    """
    attrs = {"depth_radius": depth_radius, "bias": bias, "alpha": alpha, "beta": beta}
    return dispatch("LRN", (x,), attrs)
