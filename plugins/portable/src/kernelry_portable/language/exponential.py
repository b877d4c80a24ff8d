"""Powers, logarithms, and the hyperbolic and error functions.

Shading languages give their logarithm an absolute error, not a relative one, and leave many
edge cases undefined, so these use series where that matters.
"""

import math
from collections.abc import Sequence

import numpy as np

from kernelry_portable.language.control import fast_math, loop, var
from kernelry_portable.language.ir import FLOAT32, INT32
from kernelry_portable.language.logic import (
    copysign,
    fast_maximum,
    fast_minimum,
    float_function,
    floor,
    fma,
    is_odd,
    isfinite,
    isinf,
    keep_nan,
    magnitude_bits,
    maximum,
    power_of_two,
    primitive,
    signbit,
    where,
)
from kernelry_portable.language.values import LIBRARY, Operand, Value, unify, value

_LN2 = math.log(2)
_ROOT_HALF_BITS = 0x3F3504F3
# Beyond this, a square overflows or swallows the 1 that is added to it.
_HUGE = 1e9


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Return `sum(c * x ** k)` by Horner's rule."""
    total = value(float(coefficients[-1]), x.dtype)
    # These series are well conditioned, in any order.
    with fast_math():
        for coefficient in reversed(coefficients[:-1]):
            total = fma(total, x, float(coefficient))
    return total


def sqrt(x: Operand) -> Value:
    return primitive("sqrt", x)


def exp(x: Operand) -> Value:
    return primitive("exp", x)


@float_function
def fast_exp(x: Value) -> Value:
    """Return `exp(x)` by the device's quickest way, whose error grows with `abs(x)`."""
    return exp(x)


@float_function
def fast_exp2(x: Value) -> Value:
    """Return `2 ** x` as `fast_exp` would. On most GPUs it is that function less one product."""
    return fast_exp(x * _LN2)


@float_function
def fast_reciprocal(x: Value) -> Value:
    """Return `1 / x` by the device's quickest way, for `abs(x)` from 1e-37 to 1e37."""
    return 1 / x


@float_function
def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


@float_function
def exp2(x: Value) -> Value:
    whole = floor(fast_minimum(fast_maximum(x, -252.0), 252.0) + 0.5)
    return keep_nan(_scale(exp((x - whole) * _LN2), whole.astype(INT32)), x)


def _scale(x: Value, exponent: Value) -> Value:
    """Return `x * 2 ** exponent`. The bit cast keeps compilers from joining the two factors."""
    half = exponent >> 1
    partly = (magnitude_bits(x * power_of_two(half))).bitcast(FLOAT32)
    return partly * power_of_two(exponent - half)


@float_function
def expm1(x: Value) -> Value:
    series = x * polynomial(x, [1 / math.factorial(k) for k in range(1, 9)])
    return where(abs(x) < 0.5, series, exp(x) - 1)


def _split_log(x: Value, excess: Value | None = None) -> tuple[Value, Value]:
    """Return the whole number nearest to `log2(x)`, and the natural logarithm of the factor left.

    `excess` is `x - 1`, where the caller knows that more exactly than `x`.
    """
    is_subnormal = magnitude_bits(x) < 0x800000
    bits = where(is_subnormal, magnitude_bits(x).astype(FLOAT32), x).bitcast(INT32)
    exponent = (bits - _ROOT_HALF_BITS) >> 23
    rest = (bits - (exponent << 23)).bitcast(FLOAT32) - 1
    exponent = where(is_subnormal, exponent - 149, exponent)
    if excess is not None:
        rest = where(exponent == 0, excess, rest)
    # The logarithm of 1 + rest is twice the atanh of this.
    ratio = rest / (rest + 2)
    return exponent.astype(FLOAT32), ratio * polynomial(
        ratio * ratio, [2 / k for k in (1, 3, 5, 7, 9)]
    )


def log_edges(x: Value, result: Value) -> Value:
    result = where(isfinite(x), result, x)
    return where(magnitude_bits(x) == 0, -math.inf, where(signbit(x), math.nan, result))


@float_function
def log(x: Value) -> Value:
    whole, rest = _split_log(x)
    return log_edges(x, fma(whole, _LN2, rest))


@float_function
def log2(x: Value) -> Value:
    whole, rest = _split_log(x)
    return log_edges(x, fma(rest, 1 / _LN2, whole))


@float_function
def log10(x: Value) -> Value:
    return log(x) * (1 / math.log(10))


@float_function
def log1p(x: Value) -> Value:
    whole, rest = _split_log(1 + x, x)
    return where(abs(x) < 1e-8, x, log_edges(1 + x, fma(whole, _LN2, rest)))


@float_function
def _power(x: Value, y: Value) -> Value:
    return finish_power(x, y, where(abs(x) == 1, 1.0, exp2(y * log2(abs(x)))), 1e37)


def finish_power(x: Value, y: Value, general: Value, large: float) -> Value:
    """Return `x ** y` from `abs(x) ** y`. Up to `large`, a float has a normal reciprocal."""
    is_whole = floor(y) == y
    # Small whole powers are multiplied out, so that 10 ** 3 is 1000 exactly.
    count = fast_minimum(abs(y), 15.0).astype(INT32)
    product, square = value(1.0), abs(x)
    for bit in (1, 2, 4, 8):
        product, square = where((count & bit) != 0, product * square, product), square * square
    is_small = is_whole & (abs(y) <= 15) & ((y >= 0) | ((product > 1 / large) & (product < large)))
    result = where(is_small, where(y < 0, 1 / product, product), general)
    result = where(is_odd(y) & is_whole, copysign(result, x), result)
    return where((x < 0) & isfinite(x) & ~is_whole, math.nan, result)


def power(x: Operand, y: Operand) -> Value:
    """Return `x ** y`. An integer to a negative power is the reciprocal, truncated."""
    base, exponent = map(Value, unify("**", "iufc", x, y))
    if exponent.node.op == "constant" and exponent.node.detail in (1, 2, 3, 4):
        square = base * base
        return [base, square, square * base, square * square][int(exponent.node.detail) - 1]
    if base.dtype.kind in "fc":
        return _power(base, exponent)
    result, factor, bits = var(1, base.dtype), var(base), var(exponent)
    for _ in loop(8 * base.dtype.itemsize):
        result.set(where((bits & 1) == 1, result * factor, result))
        factor *= factor
        bits >>= 1
    return where((exponent < 0) & (abs(base) != 1), 0, result)


@float_function
def hypot(x: Value, y: Value) -> Value:
    large = fast_maximum(abs(x), abs(y))
    unit = where(large > 2.0**60, 2.0**70, where(large < 2.0**-60, 2.0**-90, 1.0))
    inverse = where(large > 2.0**60, 2.0**-70, where(large < 2.0**-60, 2.0**90, 1.0))
    a, b = (magnitude_bits(side * inverse).bitcast(FLOAT32) for side in (x, y))
    return where(isinf(x) | isinf(y), math.inf, sqrt(a * a + b * b) * unit)


def _half_exp(x: Value) -> Value:
    """Return `exp(x) / 2`, which is finite a little longer than `exp(x)`."""
    return where(x < 80, 0.5 * exp(x), exp(x - 16) * (math.exp(16) / 2))


@float_function
def sinh(x: Value) -> Value:
    series = x * polynomial(x * x, [1 / math.factorial(k) for k in range(1, 13, 2)])
    half = _half_exp(abs(x))
    return where(abs(x) < 1, series, copysign(half - 0.25 / half, x))


@float_function
def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + 0.25 / half


@float_function
@fast_math()
def tanh(x: Value) -> Value:
    # Nothing here cancels, `exp` sees only moderate numbers, and a NaN takes the series.
    series = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    growth = exp(2 * fast_minimum(abs(x), 10.0))
    # A driver that multiplies the series out, as x - x ** 3 / 3, turns -0 into 0.
    return copysign(where(abs(x) >= 0.35, 1 - 2 / (growth + 1), series), x)


@float_function
def fast_tanh(x: Value) -> Value:
    """Return `tanh(x)` with an absolute error of about 1e-6."""
    return 1 - 2 / (fast_exp(2 * x) + 1)


@float_function
def asinh(x: Value) -> Value:
    size = abs(x)
    moderate = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return copysign(where(size > _HUGE, log(size) + _LN2, moderate), x)


@float_function
def acosh(x: Value) -> Value:
    excess = x - 1
    moderate = log1p(excess + sqrt(excess * (x + 1)))
    return where(x >= 1, where(x > _HUGE, log(x) + _LN2, moderate), math.nan)


@float_function
def atanh(x: Value) -> Value:
    size = abs(x)
    return where(size <= 1, copysign(0.5 * log1p(2 * size / (1 - size)), x), math.nan)


@float_function
def sigmoid(x: Value) -> Value:
    decay = exp(-abs(x))
    return where(x < 0, decay, 1.0) / (1 + decay)


@float_function
def softplus(x: Value) -> Value:
    return maximum(x, 0.0) + log1p(exp(-abs(x)))


def _fit_erfc() -> list[float]:
    """Fit `erfc(x) * exp(x * x) / t` by a polynomial in `t - 0.5`, where `t = 2 / (2 + x)`."""
    t = 0.58 + 0.42 * np.cos(np.pi * (np.arange(40) + 0.5) / 40)
    scaled = np.array([math.erfc(x) * math.exp(x * x) for x in 2 / t - 2]) / t
    return [float(c) for c in np.linalg.lstsq(np.vander(t - 0.5, 10, True), scaled)[0]]


_ERFC = _fit_erfc()


def _upper_tail(size: Value) -> Value:
    t = 2 / (2 + size)
    return t * polynomial(t - 0.5, _ERFC) * exp(-size * size)


@float_function
def erf(x: Value) -> Value:
    terms = [2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(7)]
    return copysign(where(abs(x) < 0.6, x * polynomial(x * x, terms), 1 - _upper_tail(abs(x))), x)


@float_function
def erfc(x: Value) -> Value:
    tail = _upper_tail(abs(x))
    return where(x < 0, 2 - tail, tail)


LIBRARY["power"] = power
