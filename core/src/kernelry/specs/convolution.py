"""Specs of the standard kernels: the convolution family.

Filters are ``[*window, in_channels, out_channels]`` in either layout; a depthwise filter's last
axis is the channel multiplier. ``call.facts`` is the forward operation's ``Geometry``.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from kernelry.errors import InvalidArgumentError
from kernelry.specification import Inferred, Meta
from kernelry.specs.domains import common_float
from kernelry.specs.epilogue import check_epilogue
from kernelry.specs.geometry import (
    Geometry,
    Sizes,
    Sliding,
    per_axis,
    require_shape,
    sliding_spec,
    window_geometry,
)


def _geometry(
    input_shape: tuple[int, ...],
    filter_shape: tuple[int, ...],
    rank: int,
    depthwise: bool,
    sliding: Sliding,
) -> tuple[Geometry, dict[str, Any]]:
    if len(filter_shape) != rank + 2:
        last = "multiplier" if depthwise else "out_channels"
        raise InvalidArgumentError(
            f"the filter must have {rank + 2} axes (the window's {rank}, in_channels, {last}), "
            f"but has shape {filter_shape}"
        )
    channels, last_axis = filter_shape[-2:]
    out_channels = channels * last_axis if depthwise else last_axis
    geometry, attrs = window_geometry(input_shape, filter_shape[:-2], out_channels, sliding)
    if geometry.in_channels != channels:
        raise InvalidArgumentError(
            f"the input of shape {input_shape} has {geometry.in_channels} channels in "
            f"{sliding.data_format}, but the filter of shape {filter_shape} expects {channels}"
        )
    return geometry, attrs


def _declare_convolution(
    forward_name: str, input_name: str, filter_name: str, layout: str, *, depthwise: bool = False
) -> None:
    rank = len(layout) - 2

    @sliding_spec(forward_name, layout)
    def forward(x: Meta, filter: Meta, *, sliding: Sliding) -> Inferred:
        """Cross-correlate ``x``, padded with zeros, with ``filter``."""
        geometry, attrs = _geometry(x.shape, filter.shape, rank, depthwise, sliding)
        dtype, cast = common_float(x=x, filter=filter)
        return Inferred(Meta(geometry.output_shape, dtype), attrs=attrs, cast=cast, facts=geometry)

    @sliding_spec(input_name, layout)
    def backprop_input(dy: Meta, filter: Meta, *, input_shape: Sizes, sliding: Sliding) -> Inferred:
        """The transposed convolution: the gradient of the forward kernel's ``x``."""
        shape = per_axis("input_shape", input_shape, rank + 2, least=0)
        geometry, attrs = _geometry(shape, filter.shape, rank, depthwise, sliding)
        require_shape("dy", dy.shape, geometry.output_shape)
        dtype, cast = common_float(dy=dy, filter=filter)
        attrs["input_shape"] = shape
        return Inferred(Meta(shape, dtype), attrs=attrs, cast=cast, facts=geometry)

    @sliding_spec(filter_name, layout)
    def backprop_filter(x: Meta, dy: Meta, *, filter_shape: Sizes, sliding: Sliding) -> Inferred:
        """The gradient of the forward kernel's ``filter``."""
        shape = per_axis("filter_shape", filter_shape, rank + 2, least=0)
        geometry, attrs = _geometry(x.shape, shape, rank, depthwise, sliding)
        require_shape("dy", dy.shape, geometry.output_shape)
        dtype, cast = common_float(x=x, dy=dy)
        attrs["filter_shape"] = shape
        return Inferred(Meta(shape, dtype), attrs=attrs, cast=cast, facts=geometry)


def _declare_fused(name: str, *, depthwise: bool) -> None:
    @sliding_spec(name, "NHWC")
    def fused(
        x: Meta,
        filter: Meta,
        bias: Meta | None = None,
        prelu_activation_weights: Meta | None = None,
        *,
        sliding: Sliding,
        activation: str = "linear",
        leakyrelu_alpha: float = 0.2,
    ) -> Inferred:
        """``activation(convolution + bias)``.

        ``bias`` and the PReLU weights broadcast against the output, but a vector always runs
        along the channels.
        """
        geometry, attrs = _geometry(x.shape, filter.shape, 2, depthwise, sliding)
        weights = prelu_activation_weights
        dtype, cast = common_float(x=x, filter=filter, bias=bias, prelu_activation_weights=weights)
        output = Meta(geometry.output_shape, dtype)
        bias, weights = (
            None if meta is None else Meta(geometry.channel_shape(meta.shape), dtype)
            for meta in (bias, weights)
        )
        check_epilogue(output, bias, weights, activation)
        return Inferred(output, attrs=attrs, cast=cast, facts=geometry)


_declare_convolution("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter", "NHWC")
_declare_convolution("Conv3D", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2", "NDHWC")
_declare_convolution(
    "DepthwiseConv2dNative",
    "DepthwiseConv2dNativeBackpropInput",
    "DepthwiseConv2dNativeBackpropFilter",
    "NHWC",
    depthwise=True,
)
_declare_fused("FusedConv2D", depthwise=False)
_declare_fused("FusedDepthwiseConv2D", depthwise=True)


def _dilation_geometry(x: Meta, filter: Meta, sliding: Sliding) -> tuple[Geometry, dict[str, Any]]:
    if filter.ndim != 3:
        raise InvalidArgumentError(
            f"the filter must be [height, width, channels], but has shape {filter.shape}"
        )
    return _geometry(x.shape, (*filter.shape, 1), 2, True, sliding)


def _declare_dilation(name: str, *, indices: bool) -> None:
    @sliding_spec(name, "NHWC")
    def dilation(x: Meta, filter: Meta, *, sliding: Sliding) -> Inferred:
        """Greyscale dilation: the greatest ``x + filter`` in each window, without the padding.

        Dilation2DArgmax gives that tap's flat index in ``x`` and in ``filter`` instead: the first
        of equals, and -1 for a window that holds only padding.
        """
        geometry, attrs = _dilation_geometry(x, filter, sliding)
        dtype, cast = common_float(x=x, filter=filter)
        output = Meta(geometry.output_shape, np.dtype("int32") if indices else dtype)
        outputs = (output, output) if indices else output
        return Inferred(outputs, attrs=attrs, cast=cast, facts=geometry)


def _declare_dilation_backprop(name: str, *, of_filter: bool) -> None:
    @sliding_spec(name, "NHWC")
    def backprop(x: Meta, filter: Meta, dy: Meta, *, sliding: Sliding) -> Inferred:
        """A gradient of Dilation2D: each ``dy`` goes to the tap that won its window."""
        geometry, attrs = _dilation_geometry(x, filter, sliding)
        require_shape("dy", dy.shape, geometry.output_shape)
        dtype, cast = common_float(x=x, filter=filter, dy=dy)
        output = Meta(filter.shape if of_filter else x.shape, dtype)
        return Inferred(output, attrs=attrs, cast=cast, facts=geometry)


_declare_dilation("Dilation2D", indices=False)
_declare_dilation("Dilation2DArgmax", indices=True)
_declare_dilation_backprop("Dilation2DBackpropInput", of_filter=False)
_declare_dilation_backprop("Dilation2DBackpropFilter", of_filter=True)
