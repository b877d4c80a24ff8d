"""An elementwise kernel. Its gradients are derived from its body."""

import numpy as np

import kernelry as kr
import kernelry_portable as kp


@kr.spec
def Snake(x: kr.Meta, frequency: kr.Meta) -> kr.Meta:
    """The periodic activation `x + sin(frequency * x) ** 2 / frequency`, with broadcasting."""
    if x.dtype != frequency.dtype or x.dtype.kind != "f":
        raise kr.DTypeError("x and frequency must have one floating-point dtype")
    try:
        return kr.Meta(np.broadcast_shapes(x.shape, frequency.shape), x.dtype)
    except ValueError:
        raise kr.InvalidArgumentError("the shapes of x and frequency must broadcast") from None


@kp.elementwise(Snake)
def snake(x: kp.Value, frequency: kp.Value) -> kp.Value:
    wave = kp.sin(frequency * x)
    return x + wave * wave / frequency
