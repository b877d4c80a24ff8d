"""GELU, as elementwise kernels that `kr.jit` fuses into the products beside them."""

import math

import kernelry as kr
import kernelry_portable as kp
from kernelry_fused.kernels.activation import CUBIC, LINEAR, Gelu, GeluGrad, slope, value

# From here on the approximate gate is 0 or 1 in float16, and its exponential still fits a float32.
_SATURATED_IN_HALF = 9.0
# log2 of the normal distribution's upper tail, from the highest power down: a least-squares fit at
# Chebyshev's nodes on [0, 6], where the tail is within 4e-6 of itself. It goes on falling, to -238.
_LOG_TAIL = (
    -1.88962623e-06,
    6.26814010e-05,
    -9.38867933e-04,
    8.53946133e-03,
    -5.40206871e-02,
    -4.58409777e-01,
    -1.15126915,
    -0.99999434,
)
_END_OF_TAIL = 16.0


@kp.fast_math()
def _rough_gate(x: kp.Value) -> tuple[kp.Value, kp.Value]:
    """`x` held to where the gate varies, and the gate, to float16's precision. NaN is lost.

    In float16 the exact functions would take longer than the loads and stores.
    """
    held = kp.fast_minimum(kp.fast_maximum(x, -_SATURATED_IN_HALF), _SATURATED_IN_HALF)
    return held, kp.fast_reciprocal(1 + kp.fast_exp(held * (-LINEAR - CUBIC * held * held)))


@kp.fast_math()
def _rough_tail(x: kp.Value) -> tuple[kp.Value, kp.Value]:
    """`abs(x)` held to where the tail ends, and the tail, for 16-bit results. NaN is lost."""
    held = kp.fast_minimum(kp.abs(x), _END_OF_TAIL)
    exponent = kp.value(_LOG_TAIL[0])
    for coefficient in _LOG_TAIL[1:]:
        exponent = kp.fma(exponent, held, coefficient)
    return held, kp.fast_exp2(exponent)


@kp.elementwise(Gelu)
def gelu(x: kp.Value, *, approximate: bool, out: kr.Meta) -> kp.Value:
    if approximate and out.dtype == kr.float16:
        return kp.maximum(x, -_SATURATED_IN_HALF) * _rough_gate(x)[1]
    if not approximate and out.dtype.itemsize == 2:
        held, tail = _rough_tail(x)
        return kp.maximum(x, 0.0) - held * tail
    return value(kp, x, approximate)


@kp.elementwise(GeluGrad)
def gelu_grad(dy: kp.Value, x: kp.Value, *, approximate: bool, out: kr.Meta) -> kp.Value:
    if approximate and out.dtype == kr.float16:
        held, gate = _rough_gate(x)
        with kp.fast_math():
            rough = gate + gate * (1 - gate) * held * (LINEAR + 3 * CUBIC * held * held)
        return dy * kp.where(kp.isnan(x), x, rough)
    if not approximate and out.dtype.itemsize == 2:
        held, tail = _rough_tail(x)
        with kp.fast_math():
            below = tail - held * kp.fast_exp(-0.5 * held * held) * (1 / math.sqrt(2 * math.pi))
        return dy * kp.where(kp.isnan(x), x, kp.where(x < 0, below, 1 - below))
    return dy * slope(kp, x, approximate)
