"""Pooling. The keywords are those of `conv2d`, but ``strides`` defaults to the window's size."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

from kernelry.engine.dispatch import dispatch, dispatch_many

if TYPE_CHECKING:
    from kernelry.array.convolution import Window
    from kernelry.engine.tensor import Tensor
    from kernelry.specs.geometry import Sizes

__all__ = ["avg_pool", "avg_pool3d", "max_pool", "max_pool3d", "max_pool_with_argmax"]


def _attrs(filter_size: Sizes, window: Window) -> dict[str, Any]:
    return {"filter_size": filter_size, "strides": filter_size, **window}


def max_pool(x: Tensor, filter_size: Sizes, **window: Unpack[Window]) -> Tensor:
    """Return each window's maximum. Takes `conv2d`'s keywords; windows abut by default.

    >>> import kernelry as kr
    >>> kr.max_pool(kr.ones((1, 8, 8, 3)), 2).shape
    (1, 4, 4, 3)
    """
    return dispatch("MaxPool", (x,), _attrs(filter_size, window))


def avg_pool(x: Tensor, filter_size: Sizes, **window: Unpack[Window]) -> Tensor:
    """Like `max_pool`, but each window's mean, in which padding is not counted."""
    return dispatch("AvgPool", (x,), _attrs(filter_size, window))


def max_pool3d(x: Tensor, filter_size: Sizes, **window: Unpack[Window]) -> Tensor:
    """Like `max_pool` over depth, height and width, in ``"NDHWC"`` or ``"NCDHW"``."""
    return dispatch("MaxPool3D", (x,), _attrs(filter_size, window))


def avg_pool3d(x: Tensor, filter_size: Sizes, **window: Unpack[Window]) -> Tensor:
    """Like `avg_pool` over depth, height and width, in ``"NDHWC"`` or ``"NCDHW"``."""
    return dispatch("AvgPool3D", (x,), _attrs(filter_size, window))


def max_pool_with_argmax(
    x: Tensor, filter_size: Sizes, *, include_batch_in_index: bool = False, **window: Unpack[Window]
) -> tuple[Tensor, Tensor]:
    """Return `max_pool`'s result and each maximum's flat index in its image, or in all of ``x``."""
    attrs = _attrs(filter_size, window)
    attrs |= {"include_batch_in_index": include_batch_in_index, "propagate_nan": True}
    maxima, indices = dispatch_many("MaxPoolWithArgmax", (x,), attrs)
    return maxima, indices
