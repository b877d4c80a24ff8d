"""Gradients and composites: the pooling family."""

import math

import kernelry as kr
from kernelry_standard.kernels.windows import Gradients, picked, window_attrs


@kr.gradient("AvgPool")
@kr.gradient("AvgPool3D")
@kr.gradient("MaxPool")
@kr.gradient("MaxPool3D")
def pool(call: kr.KernelCall, x: kr.Tensor, _: kr.Tensor) -> Gradients:
    return {"x": lambda dy: kr.run_kernel(f"{call.kernel}Grad", [dy, x], call.attrs)}


@kr.gradient("MaxPoolWithArgmax")
@kr.gradient("MaxPool3DWithArgmax")
def max_pool_with_argmax(call: kr.KernelCall, x: kr.Tensor, _: object) -> Gradients:
    def of_x(dy: tuple[kr.Tensor, ...]) -> kr.Tensor:
        ranked = x if call.attrs["propagate_nan"] else kr.where(kr.isnan(x), -math.inf, x)
        backward = call.kernel.replace("WithArgmax", "Grad")
        dx: kr.Tensor = kr.run_kernel(backward, [dy[0], ranked], window_attrs(call))
        return dx

    return {"x": of_x}


@kr.gradient("AvgPoolGrad")
@kr.gradient("AvgPool3DGrad")
def average_pool_gradient(call: kr.KernelCall, *_: kr.Tensor) -> Gradients:
    def pooled(x: kr.Tensor) -> kr.Tensor:
        means: kr.Tensor = kr.run_kernel(call.kernel.removesuffix("Grad"), [x], call.attrs)
        return means

    def of_dy(ddx: kr.Tensor) -> kr.Tensor:
        if not any(call.facts.pad_before + call.facts.pad_after):
            return pooled(ddx)
        # A window of only padding has no mean, and its dy reaches nothing.
        return kr.where(kr.isnan(pooled(kr.ones_like(ddx))), 0.0, pooled(ddx))

    return {"dy": of_dy, "input": None}


@kr.gradient("MaxPoolGrad")
@kr.gradient("MaxPool3DGrad")
def max_pool_gradient(call: kr.KernelCall, dy: kr.Tensor, x: kr.Tensor, *_: object) -> Gradients:
    def of_dy(ddx: kr.Tensor) -> kr.Tensor:
        attrs = {**call.attrs, "include_batch_in_index": True, "propagate_nan": True}
        return picked(ddx, kr.run_kernel(call.kernel.replace("Grad", "WithArgmax"), [x], attrs)[1])

    return {"dy": of_dy, "input": None, "output": None}
