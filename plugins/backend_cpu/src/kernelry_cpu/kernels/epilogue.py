"""The bias and activation that fused products and convolutions end with."""

import numpy as np

import kernelry as kr
from kernelry_cpu.kernels.elementwise import FORMULAS
from kernelry_cpu.kernels.precision import Array, widen
from kernelry_cpu.kernels.rows import combine_rows, relu, repeats_along


def apply_epilogue(
    call: kr.KernelCall, result: Array, bias: Array | None, prelu_activation_weights: Array | None
) -> Array:
    """Add the bias and apply the call's activation, in `result` itself where that is faster."""
    if bias is not None and repeats_along(bias, result):
        combine_rows(np.add, result, widen(bias), result)
    elif bias is not None:
        result += widen(bias)
    match call.attrs["activation"]:
        case "linear":
            return result
        case "relu":
            return relu(result, result)
        case "relu6":
            return result.clip(0, 6, out=result)
        case "leakyrelu":
            return FORMULAS["LeakyRelu"](result, call.attrs["leakyrelu_alpha"])
        case "prelu":
            return FORMULAS["Prelu"](result, prelu_activation_weights)
        case activation:
            return FORMULAS[activation.capitalize()](result)
