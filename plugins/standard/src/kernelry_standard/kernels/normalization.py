"""Gradients and composites: the normalization family."""

import math

import kernelry as kr
from kernelry_standard import unbroadcast
from kernelry_standard.kernels.windows import Gradients


@kr.gradient("Softmax")
def softmax(call: kr.KernelCall, logits: kr.Tensor, y: kr.Tensor) -> Gradients:
    axis = call.attrs["dim"]
    return {"logits": lambda dy: (dy - kr.sum(dy * y, axis=axis, keepdims=True)) * y}


@kr.gradient("LogSoftmax")
def log_softmax(call: kr.KernelCall, logits: kr.Tensor, y: kr.Tensor) -> Gradients:
    axis = call.attrs["axis"]
    return {"logits": lambda dy: dy - kr.exp(y) * kr.sum(dy, axis=axis, keepdims=True)}


@kr.gradient("FusedBatchNorm")
def batch_norm(
    call: kr.KernelCall,
    x: kr.Tensor,
    scale: kr.Tensor | None,
    offset: kr.Tensor | None,
    mean: kr.Tensor,
    variance: kr.Tensor,
    _: kr.Tensor,
) -> Gradients:
    def factor(scale: kr.Tensor | None) -> kr.Tensor:
        inverse = kr.rsqrt(variance + call.attrs["variance_epsilon"])
        return inverse if scale is None else inverse * scale

    def summed(name: str, dy: kr.Tensor) -> kr.Tensor:
        return unbroadcast(dy, call.inputs[name])

    def of_variance(dy: kr.Tensor) -> kr.Tensor:
        slope = -0.5 * factor(scale) / (variance + call.attrs["variance_epsilon"])
        return summed("variance", (x - mean) * slope * dy)

    return {
        "x": lambda dy: dy * factor(scale),
        "scale": lambda dy: summed("scale", (x - mean) * factor(None) * dy),
        "offset": lambda dy: summed("offset", dy),
        "mean": lambda dy: -summed("mean", dy * factor(scale)),
        "variance": of_variance,
    }


def _nearby_sum(x: kr.Tensor, radius: int) -> kr.Tensor:
    """Sum within ``radius`` along the last axis, as a convolution with ones."""
    channels = x.shape[-1]
    ones = kr.ones((1, 2 * min(radius, channels) + 1, 1, 1), dtype=x.dtype)
    rows = kr.reshape(x, (1, math.prod(x.shape[:-1]), channels, 1))
    return kr.reshape(kr.depthwise_conv2d(rows, ones, pad="same"), x.shape)


def _norm(call: kr.KernelCall, x: kr.Tensor) -> kr.Tensor:
    """LRN's base, in at least float32: squares soon overflow float16."""
    x = kr.astype(x, kr.result_type(x.dtype, kr.float32), copy=False)
    squares = _nearby_sum(x * x, call.attrs["depth_radius"])
    return squares * float(call.attrs["alpha"]) + float(call.attrs["bias"])


@kr.composite("LRN")
def local_response_norm(call: kr.KernelCall, x: kr.Tensor) -> kr.Tensor:
    return kr.astype(x * _norm(call, x) ** -call.attrs["beta"], x.dtype, copy=False)


@kr.gradient("LRN")
def of_local_response_norm(call: kr.KernelCall, x: kr.Tensor, y: kr.Tensor) -> Gradients:
    return {"x": lambda dy: kr.run_kernel("LRNGrad", [x, y, dy], call.attrs)}


@kr.composite("LRNGrad")
def local_response_norm_gradient(
    call: kr.KernelCall, x: kr.Tensor, y: kr.Tensor, dy: kr.Tensor
) -> kr.Tensor:
    norm, alpha, beta = _norm(call, x), call.attrs["alpha"], call.attrs["beta"]
    through_norms = _nearby_sum(y / norm * dy, call.attrs["depth_radius"])
    result = dy * norm**-beta - 2 * alpha * beta * through_norms * x
    return kr.astype(result, x.dtype, copy=False)
