"""Convolutions and greyscale dilation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypedDict, Unpack

from kernelry.engine.dispatch import dispatch

if TYPE_CHECKING:
    from kernelry.engine.tensor import Tensor
    from kernelry.specs.geometry import Padding, Sizes

__all__ = [
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "conv3d_transpose",
    "depthwise_conv2d",
    "dilation2d",
]


class Window(TypedDict, total=False):
    """The keywords of every function that slides a window; `conv2d` describes them."""

    strides: Sizes
    pad: Padding
    data_format: str
    dilations: Sizes
    dim_rounding_mode: str | None


def conv2d(
    x: Tensor,
    filter: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "linear",
    **window: Unpack[Window],
) -> Tensor:
    """Cross-correlate images with a filter of shape [height, width, in_channels, out_channels].

    ``bias`` and ``activation`` (relu, relu6, elu, leakyrelu or sigmoid) follow. The other keywords:

    - ``strides``, ``dilations``: a number, or one for each spatial axis; 1 by default.
    - ``pad``: ``"valid"`` (the default), ``"same"``, a number, or a (before, after) pair an axis.
    - ``data_format``: ``"NHWC"`` (the default) or ``"NCHW"``.
    - ``dim_rounding_mode``: ``"floor"``, ``"round"`` or ``"ceil"``, for the output's size under
      numeric or explicit padding.

    >>> import kernelry as kr
    >>> kr.conv2d(kr.ones((1, 8, 8, 3)), kr.ones((3, 3, 3, 16)), strides=2, pad="same").shape
    (1, 4, 4, 16)
    """
    if bias is None and activation == "linear":
        return dispatch("Conv2D", (x, filter), {**window})
    return dispatch("FusedConv2D", (x, filter, bias, None), {**window, "activation": activation})


def depthwise_conv2d(
    x: Tensor,
    filter: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "linear",
    **window: Unpack[Window],
) -> Tensor:
    """Like `conv2d`, but each channel alone, with a filter [height, width, channels, multiplier].

    >>> import kernelry as kr
    >>> kr.depthwise_conv2d(kr.ones((1, 8, 8, 3)), kr.ones((3, 3, 3, 2))).shape
    (1, 6, 6, 6)
    """
    if bias is None and activation == "linear":
        return dispatch("DepthwiseConv2dNative", (x, filter), {**window})
    attrs = {**window, "activation": activation}
    return dispatch("FusedDepthwiseConv2D", (x, filter, bias, None), attrs)


def conv2d_transpose(
    x: Tensor, filter: Tensor, output_shape: Sequence[int], **window: Unpack[Window]
) -> Tensor:
    """Apply the transpose of the `conv2d` that maps ``output_shape`` to the shape of ``x``.

    The filter is therefore [height, width, the result's channels, the channels of ``x``].

    >>> import kernelry as kr
    >>> x, filter = kr.ones((1, 4, 4, 16)), kr.ones((2, 2, 3, 16))
    >>> kr.conv2d_transpose(x, filter, (1, 8, 8, 3), strides=2).shape
    (1, 8, 8, 3)
    """
    return dispatch("Conv2DBackpropInput", (x, filter), {**window, "input_shape": output_shape})


def conv3d(x: Tensor, filter: Tensor, **window: Unpack[Window]) -> Tensor:
    """Like `conv2d` over depth, height and width, in ``"NDHWC"`` or ``"NCDHW"``."""
    return dispatch("Conv3D", (x, filter), {**window})


def conv3d_transpose(
    x: Tensor, filter: Tensor, output_shape: Sequence[int], **window: Unpack[Window]
) -> Tensor:
    """Apply the transpose of the `conv3d` that maps ``output_shape`` to the shape of ``x``."""
    return dispatch("Conv3DBackpropInputV2", (x, filter), {**window, "input_shape": output_shape})


def dilation2d(x: Tensor, filter: Tensor, **window: Unpack[Window]) -> Tensor:
    """Take the greatest ``x + filter`` a window, for a filter [height, width, channels]."""
    return dispatch("Dilation2D", (x, filter), {**window})
