"""Specs of the standard kernels: the pooling family.

Padding takes no part in a window: it is never the maximum and is not counted in a mean.
``call.facts`` is the forward operation's ``Geometry``.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from kernelry.dtypes import kind_of
from kernelry.specification import Inferred, Meta
from kernelry.specs.domains import common_float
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
    x: Meta, filter_size: Sizes, layout: str, sliding: Sliding
) -> tuple[Geometry, dict[str, Any]]:
    window = per_axis("filter_size", filter_size, len(layout) - 2)
    geometry, attrs = window_geometry(x.shape, window, None, sliding)
    return geometry, attrs | {"filter_size": window}


def _ordered(x: Meta) -> tuple[np.dtype[Any], dict[str, np.dtype[Any]]]:
    """A maximum of integers is exact, so they keep their dtype."""
    return (x.dtype, {}) if kind_of(x.dtype) in "iu" else common_float(x=x)


def _declare_pool(name: str, layout: str, *, maximum: bool) -> None:
    @sliding_spec(name, layout)
    def pool(x: Meta, *, filter_size: Sizes, sliding: Sliding) -> Inferred:
        """Each window's mean or maximum: NaN or the lowest value if it holds only padding."""
        geometry, attrs = _geometry(x, filter_size, layout, sliding)
        dtype, cast = _ordered(x) if maximum else common_float(x=x)
        return Inferred(Meta(geometry.output_shape, dtype), attrs=attrs, cast=cast, facts=geometry)


def _declare_argmax(name: str, layout: str) -> None:
    @sliding_spec(name, layout)
    def pool_with_argmax(
        x: Meta,
        *,
        filter_size: Sizes,
        sliding: Sliding,
        include_batch_in_index: bool = False,
        propagate_nan: bool = False,
    ) -> Inferred:
        """Each window's maximum, and its flat index in the image, or in the whole of ``x``.

        The first of equals wins, and a window of only padding has index -1. NaN counts as -inf,
        as in TensorFlow.js, unless ``propagate_nan`` makes it the maximum, as it is in MaxPool.
        """
        geometry, attrs = _geometry(x, filter_size, layout, sliding)
        dtype, cast = _ordered(x)
        outputs = Meta(geometry.output_shape, dtype), Meta(geometry.output_shape, np.dtype("int32"))
        return Inferred(outputs, attrs=attrs, cast=cast, facts=geometry)


def _declare_gradients(average_name: str, maximum_name: str, layout: str) -> None:
    @sliding_spec(average_name, layout)
    def average_gradient(
        dy: Meta, input: Meta, *, filter_size: Sizes, sliding: Sliding
    ) -> Inferred:
        """Share each ``dy`` evenly over its window. Only the shape of ``input`` matters."""
        geometry, attrs = _geometry(input, filter_size, layout, sliding)
        require_shape("dy", dy.shape, geometry.output_shape)
        dtype, cast = common_float(dy=dy)
        return Inferred(Meta(input.shape, dtype), attrs=attrs, cast=cast, facts=geometry)

    @sliding_spec(maximum_name, layout)
    def maximum_gradient(
        dy: Meta, input: Meta, output: Meta | None = None, *, filter_size: Sizes, sliding: Sliding
    ) -> Inferred:
        """Send each ``dy`` to its window's first maximum. ``output`` is not read."""
        geometry, attrs = _geometry(input, filter_size, layout, sliding)
        require_shape("dy", dy.shape, geometry.output_shape)
        if output is not None:
            require_shape("output", output.shape, geometry.output_shape)
        dtype, cast = common_float(dy=dy, input=input)
        return Inferred(Meta(input.shape, dtype), attrs=attrs, cast=cast, facts=geometry)


_declare_pool("AvgPool", "NHWC", maximum=False)
_declare_pool("AvgPool3D", "NDHWC", maximum=False)
_declare_pool("MaxPool", "NHWC", maximum=True)
_declare_pool("MaxPool3D", "NDHWC", maximum=True)
_declare_argmax("MaxPoolWithArgmax", "NHWC")
_declare_argmax("MaxPool3DWithArgmax", "NDHWC")
_declare_gradients("AvgPoolGrad", "MaxPoolGrad", "NHWC")
_declare_gradients("AvgPool3DGrad", "MaxPool3DGrad", "NDHWC")
