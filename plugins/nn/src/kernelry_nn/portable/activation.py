"""GELU, as elementwise kernels that `kr.jit` fuses into the products beside them."""

import kernelry_portable as kp
from kernelry_nn.kernels.activation import Gelu, GeluGrad, slope, value


@kp.elementwise(Gelu)
def gelu(x: kp.Value, *, approximate: bool) -> kp.Value:
    return value(kp, x, approximate)


@kp.elementwise(GeluGrad)
def gelu_grad(dy: kp.Value, x: kp.Value, *, approximate: bool) -> kp.Value:
    return dy * slope(kp, x, approximate)
