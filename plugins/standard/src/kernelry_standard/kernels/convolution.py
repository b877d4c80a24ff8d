"""Gradients and composites: the convolution family.

A convolution and its two backward kernels are the three derivatives of one form that is linear in
``x``, ``filter`` and ``dy``, so each one's gradients are the other two.
"""

from collections.abc import Callable
from typing import Any

import kernelry as kr
from kernelry_standard.kernels.epilogue import apply_epilogue
from kernelry_standard.kernels.windows import Gradients, picked, window_attrs

_Binary = Callable[[kr.Tensor, kr.Tensor], kr.Tensor]


def _declare_gradients(forward_name: str, input_name: str, filter_name: str) -> None:
    def kernels(call: kr.KernelCall, filter: kr.Meta) -> tuple[_Binary, _Binary, _Binary]:
        def bound(name: str, **shape: Any) -> _Binary:
            return lambda a, b: kr.run_kernel(name, [a, b], window_attrs(call) | shape)

        return (
            bound(forward_name),
            bound(input_name, input_shape=call.facts.input_shape),
            bound(filter_name, filter_shape=filter.shape),
        )

    @kr.gradient(forward_name)
    def of_forward(call: kr.KernelCall, x: kr.Tensor, filter: kr.Tensor, _: kr.Tensor) -> Gradients:
        _forward, to_input, to_filter = kernels(call, call.inputs["filter"])
        return {"x": lambda dy: to_input(dy, filter), "filter": lambda dy: to_filter(x, dy)}

    @kr.gradient(input_name)
    def of_input(call: kr.KernelCall, dy: kr.Tensor, filter: kr.Tensor, _: kr.Tensor) -> Gradients:
        forward, _to_input, to_filter = kernels(call, call.inputs["filter"])
        return {"dy": lambda ddx: forward(ddx, filter), "filter": lambda ddx: to_filter(ddx, dy)}

    @kr.gradient(filter_name)
    def of_filter(call: kr.KernelCall, x: kr.Tensor, dy: kr.Tensor, _: kr.Tensor) -> Gradients:
        forward, to_input, _to_filter = kernels(call, call.output)
        return {"x": lambda ddw: to_input(dy, ddw), "dy": lambda ddw: forward(x, ddw)}


_declare_gradients("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter")
_declare_gradients("Conv3D", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2")
_declare_gradients(
    "DepthwiseConv2dNative",
    "DepthwiseConv2dNativeBackpropInput",
    "DepthwiseConv2dNativeBackpropFilter",
)


def _declare_fused(name: str, convolution: str) -> None:
    @kr.composite(name)
    def fused(
        call: kr.KernelCall, x: kr.Tensor, filter: kr.Tensor, *tail: kr.Tensor | None
    ) -> kr.Tensor:
        bias, slopes = (
            None if each is None else kr.reshape(each, call.facts.channel_shape(each.shape))
            for each in tail
        )
        result = kr.run_kernel(convolution, [x, filter], window_attrs(call))
        return apply_epilogue(call, result, bias, slopes)


_declare_fused("FusedConv2D", "Conv2D")
_declare_fused("FusedDepthwiseConv2D", "DepthwiseConv2dNative")


@kr.gradient("Dilation2D")
def dilation(call: kr.KernelCall, x: kr.Tensor, filter: kr.Tensor, _: kr.Tensor) -> Gradients:
    return {
        "x": lambda dy: kr.run_kernel("Dilation2DBackpropInput", [x, filter, dy], call.attrs),
        "filter": lambda dy: kr.run_kernel("Dilation2DBackpropFilter", [x, filter, dy], call.attrs),
    }


@kr.gradient("Dilation2DBackpropInput")
@kr.gradient("Dilation2DBackpropFilter")
def dilation_backprop(
    call: kr.KernelCall, x: kr.Tensor, filter: kr.Tensor, *_: kr.Tensor
) -> Gradients:
    def of_dy(cotangent: kr.Tensor) -> kr.Tensor:
        in_x, in_filter = kr.run_kernel("Dilation2DArgmax", [x, filter], call.attrs)
        return picked(cotangent, in_x if call.kernel == "Dilation2DBackpropInput" else in_filter)

    return {"x": None, "filter": None, "dy": of_dy}
