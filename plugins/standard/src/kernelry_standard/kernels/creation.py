"""Gradients and composites of the kernels that make tensors."""

from typing import Any

import kernelry as kr


@kr.composite("ZerosLike")
def zeros_like(call: kr.KernelCall, x: kr.Tensor) -> kr.Tensor:
    return kr.zeros_like(x)


@kr.composite("OnesLike")
def ones_like(call: kr.KernelCall, x: kr.Tensor) -> kr.Tensor:
    return kr.ones_like(x)


@kr.gradient("ZerosLike")
@kr.gradient("OnesLike")
@kr.gradient("OneHot")
def no_gradient(call: kr.KernelCall, x: kr.Tensor, output: kr.Tensor) -> dict[str, None]:
    return dict.fromkeys(call.inputs)


@kr.gradient("Diag")
def diag_gradient(call: kr.KernelCall, x: kr.Tensor, output: kr.Tensor) -> dict[str, Any]:
    meta = call.inputs["x"]
    return {"x": lambda dy: kr.reshape(kr.reshape(dy, dy.size)[:: meta.size + 1], meta.shape)}


@kr.gradient("MatrixBandPart")
def matrix_band_part_gradient(
    call: kr.KernelCall, x: kr.Tensor, lower: kr.Tensor, upper: kr.Tensor, output: kr.Tensor
) -> dict[str, Any]:
    return {"input": lambda dy: kr.band_part(dy, lower, upper)}


@kr.gradient("KeepDiagonals")
def keep_diagonals_gradient(call: kr.KernelCall, x: kr.Tensor, output: kr.Tensor) -> dict[str, Any]:
    return {"x": lambda dy: kr.run_kernel("KeepDiagonals", [dy], call.attrs)}
