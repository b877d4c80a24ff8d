"""Gradients and composites: the image family."""

import kernelry as kr
from kernelry_standard import warping
from kernelry_standard.kernels.windows import Gradients


@kr.gradient("ResizeBilinear")
@kr.gradient("ResizeNearestNeighbor")
def resize(call: kr.KernelCall, images: kr.Tensor, _: kr.Tensor) -> Gradients:
    return {"images": lambda dy: kr.run_kernel(f"{call.kernel}Grad", [images, dy], call.attrs)}


@kr.gradient("ResizeBilinearGrad")
@kr.gradient("ResizeNearestNeighborGrad")
def resize_gradient(call: kr.KernelCall, *_: kr.Tensor) -> Gradients:
    forward = call.kernel.removesuffix("Grad")
    return {"images": None, "dy": lambda ddx: kr.run_kernel(forward, [ddx], call.attrs)}


@kr.composite("FlipLeftRight")
def flip_left_right(call: kr.KernelCall, image: kr.Tensor) -> kr.Tensor:
    return kr.flip(image, axis=2)


@kr.composite("CropAndResize")
@kr.composite("RotateWithOffset")
@kr.composite("Transform")
def warp(call: kr.KernelCall, image: kr.Tensor, *others: kr.Tensor) -> kr.Tensor:
    result: kr.Tensor = warping.warp(kr, call, image, *others)
    return result
