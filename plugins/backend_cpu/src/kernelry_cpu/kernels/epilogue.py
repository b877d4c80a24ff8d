"""The bias and activation that fused products and convolutions end with."""

import kernelry as kr
from kernelry_cpu.kernels.elementwise import FORMULAS
from kernelry_cpu.kernels.precision import Array, widen


def apply_epilogue(
    call: kr.KernelCall, result: Array, bias: Array | None, prelu_activation_weights: Array | None
) -> Array:
    """Add the bias, and apply the activation that the call's attributes name."""
    if bias is not None:
        result = result + widen(bias)
    match call.attrs["activation"]:
        case "linear":
            return result
        case "leakyrelu":
            return FORMULAS["LeakyRelu"](result, call.attrs["leakyrelu_alpha"])
        case "prelu":
            return FORMULAS["Prelu"](result, prelu_activation_weights)
        case activation:
            return FORMULAS[activation.capitalize()](result)
